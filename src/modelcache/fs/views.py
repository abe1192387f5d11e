"""The directories above the snapshots: what each holds, given the catalog.

snapshots/<id>/
<kind>/<org>/<name>/<tag> -> ../../../snapshots/<id>
hub/<kind>--<org>--<name>/{refs/<tag>, snapshots/<commit>/, trees/<commit>.json, .no_exist/}
private/<name>/           never listed
"""

import stat
from collections.abc import Iterator
from contextlib import suppress

from modelcache.cache.catalog import Catalog
from modelcache.cache.index import Snapshot
from modelcache.cache.questions import Pending
from modelcache.errors import Corrupt, Invalid, Unavailable
from modelcache.fs.nodes import (
    Absences,
    Folder,
    HubTree,
    Link,
    Listing,
    Node,
    Probe,
    Text,
    Unresolved,
)
from modelcache.snapshot import layout
from modelcache.snapshot.digests import is_digest
from modelcache.snapshot.refs import KINDS, Ref, Repo, is_commit, is_name

PROBE_NAME = ".ready"
PRIVATE = "private"
_TOP = (*KINDS, "hub", "snapshots")
_REPO_PARTS = ("refs", "snapshots", "trees", ".no_exist")

_Path = tuple[str, ...]


def is_fixed(directory: _Path) -> bool:
    """Whether a directory always holds the same names."""
    return not directory or (len(directory) == 2 and directory[0] == "hub")


class Views:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    def child(self, directory: _Path, name: str) -> Node | None:
        catalog, path = self._catalog, (*directory, name)
        match path:
            case (top,):
                if top == PROBE_NAME:
                    return Probe()
                return Listing(path) if top in (*_TOP, PRIVATE) else None
            case ("snapshots", id):
                return Folder("", id) if is_digest(id) and catalog.snapshot(id) else None
            case ("private", _):
                return Folder("/".join(path), id) if (id := catalog.exposed(name) or "") else None
            case ("hub", folder):
                exists = (repo := _repo(folder)) and self._has_repo(
                    repo, layout.REFS, layout.COMMITS
                )
                return Listing(path) if exists else None
            case ("hub", _, part):
                return Listing(path) if part in _REPO_PARTS else None
            case ("hub", folder, "refs", *tag):
                return self._hub_ref(Repo.from_hub_folder(folder), "/".join(tag), path)
            case ("hub", folder, part, _):
                return self._hub_commit(Repo.from_hub_folder(folder), part, name)
            case (kind, org):
                return Listing(path) if is_name(org) and catalog.has_org(kind, org) else None
            case (_, _, _):
                exists = is_name(name) and self._has_repo(Repo(*path), layout.REFS)
                return Listing(path) if exists else None
            case _:
                ref = _ref(path)
                return self._link(catalog.pointer(layout.ref_key(ref))) if ref else None

    def _link(self, snapshot: str | None) -> Link | None:
        if snapshot is None:
            return None
        # Asked for now, a missing manifest is an error here and not a dangling link.
        return Link(f"../../../snapshots/{self._snapshot(snapshot).id}")

    def _snapshot(self, id: str) -> Snapshot:
        if snapshot := self._catalog.snapshot(id):
            return snapshot
        raise Corrupt(f"a ref names snapshot {id}, which no source has")

    def _has_repo(self, repo: Repo, *roots: str) -> bool:
        # Nearly every load goes on to this ref, so asking now saves it a round trip.
        with suppress(Pending, Invalid, Unavailable):
            if self._catalog.pointer(layout.ref_key(Ref(repo))):
                return True
        return any(self._catalog.exists(f"{root}{repo.path}/") for root in roots)

    def _hub_ref(self, repo: Repo, tag: str, path: _Path) -> Node | None:
        try:
            ref = Ref(repo, tag)
        except Invalid:
            return None
        if id := self._catalog.pointer(layout.ref_key(ref)):
            commit = self._snapshot(id).commit
            with suppress(Pending, Invalid, Unavailable):  # the reader's next question
                self._catalog.pointer(layout.commit_key(repo, commit))
            return Text(commit)
        return Listing(path) if any(t.startswith(f"{tag}/") for t in self._tags(repo)) else None

    def _tags(self, repo: Repo) -> list[str]:
        segments = self._catalog.children(f"{layout.REFS}{repo.path}/")
        return [ref.tag for segment in segments if (ref := _ref((repo.path, segment)))]

    def _hub_commit(self, repo: Repo, part: str, name: str) -> Node | None:
        commit = name.removesuffix(".json")
        if not is_commit(commit) or (part == "trees") == (commit == name):
            return None
        id = self._catalog.pointer(layout.commit_key(repo, commit))
        if id is None:
            return None
        self._snapshot(id)
        if part == "trees":
            return HubTree(id)
        return (Folder if part == "snapshots" else Absences)(f"{repo.hub_folder}/{commit}", id)

    def children(self, directory: _Path) -> Iterator[tuple[str, Node]]:
        """The names in a directory, at the cost of a listing and not of a request a name."""
        catalog = self._catalog

        def subdirectories(names: "Iterator[str] | _Path") -> Iterator[tuple[str, Node]]:
            return ((name, Listing((*directory, name))) for name in dict.fromkeys(names))

        match directory:
            case ():
                yield from subdirectories(_TOP)
            case ("private",):
                return
            case ("snapshots",):
                for name in catalog.children(layout.SNAPSHOTS):
                    if is_digest(id := name.removesuffix(".json")):
                        yield id, Folder("", id)
            case ("hub",):
                keys = catalog.keys(layout.REFS) + catalog.keys(layout.COMMITS)
                refs = filter(None, (_ref((key,)) for key in keys))
                yield from subdirectories(ref.repo.hub_folder for ref in refs)
            case ("hub", _):
                yield from subdirectories(_REPO_PARTS)
            case ("hub", folder, "refs", *nested):
                tags = [tag.split("/") for tag in self._tags(Repo.from_hub_folder(folder))]
                below = [tag[len(nested) :] for tag in tags if tag[: len(nested)] == nested]
                files = {tag[0] for tag in below if len(tag) == 1}
                yield from ((name, Unresolved(stat.S_IFREG)) for name in files)
                yield from subdirectories(t[0] for t in below if t[1:] and t[0] not in files)
            case ("hub", folder, part):
                yield from self._commits(Repo.from_hub_folder(folder), part)
            case (_,) | (_, _):
                names = catalog.children(f"{layout.REFS}{'/'.join(directory)}/")
                yield from subdirectories(filter(is_name, names))
            case _:
                for name in catalog.children(f"{layout.REFS}{'/'.join(directory)}/"):
                    if _ref((*directory, name)):
                        yield name, Unresolved(stat.S_IFLNK)

    def _commits(self, repo: Repo, part: str) -> Iterator[tuple[str, Node]]:
        for commit in filter(is_commit, self._catalog.children(f"{layout.COMMITS}{repo.path}/")):
            # Another node for a directory that the kernel knows would cut off those inside it.
            id = self._catalog.copy_of(layout.commit_key(repo, commit))
            if part == "trees":
                yield f"{commit}.json", Unresolved(stat.S_IFREG)
            else:
                # Without an id it is a stand-in, which the kernel looks up before it uses.
                kind = Folder if part == "snapshots" else Absences
                yield commit, kind(f"{repo.hub_folder}/{commit}", id or "")


def _repo(folder: str) -> Repo | None:
    with suppress(Invalid):
        return Repo.from_hub_folder(folder)
    return None


def _ref(path: _Path) -> Ref | None:
    with suppress(Invalid):
        return Ref.from_path("/".join(path))
    return None
