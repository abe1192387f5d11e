"""Giving snapshots their names: refs, and commits for the Hugging Face view.

Every change is a compare-and-swap, so of two writers one wins and the other is told. What a name
pointed at is recorded as retired before the name moves, since nodes may still be reading it.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from modelcache.errors import Conflict, Corrupt, Invalid, NotFound
from modelcache.publish import leases
from modelcache.publish.content import Content
from modelcache.snapshot import layout
from modelcache.snapshot.manifest import Manifest
from modelcache.snapshot.refs import MAX_POINTER_BYTES, Ref, Repo, decode_pointer, encode_pointer
from modelcache.sources import Store

log = logging.getLogger(__name__)

_SWAP_ATTEMPTS = 20


@contextmanager
def writing(store: Store) -> Iterator[leases.Lease]:
    """Hold `gc` off a store, which becomes an origin if it is new."""
    marker = store.read_marker()
    if marker and marker.role == "cas":
        raise Invalid(f"{store.location} is a node's cache, which evicts; name an origin instead")
    with leases.hold(store, "write") as lease:
        if marker is None:
            with suppress(Conflict):
                store.swap(layout.MARKER, None, layout.encode_marker("origin"))
        yield lease


def manifest_of(store: Store, snapshot: str) -> Manifest | None:
    """None if it is missing or damaged."""
    with suppress(NotFound, Invalid, Corrupt):
        return store.read_manifest(snapshot)
    return None


def snapshot_at(store: Store, key: str) -> str | None:
    """What a ref or commit names, or None if it is missing or damaged."""
    with suppress(NotFound, Invalid):
        return store.read_pointer(key)
    return None


def manifest_at(store: Store, key: str) -> Manifest | None:
    snapshot = snapshot_at(store, key)
    return manifest_of(store, snapshot) if snapshot else None


def retire(store: Store, repo: Repo, snapshot: str) -> None:
    store.write(layout.retired_key(repo, snapshot), b"")


def covers(manifest: Manifest, other: Manifest) -> bool:
    """Whether `manifest` has every file of `other`."""
    blobs = {file.path: file.blob for file in manifest.files()}
    return all(blobs.get(file.path) == file.blob for file in other.files())


def tag_is_taken(ref: Ref) -> Conflict:
    return Conflict(f"{ref} already names other content; pass --move, or use another tag")


def refuse_if_taken(store: Store, ref: Ref, contents: Sequence[Content]) -> None:
    """Fail before any upload, where names, sizes and Hub hashes are enough to tell."""
    current = manifest_at(store, layout.ref_key(ref))
    if current is None:
        return
    files = {file.path: file for file in current.files()}
    if len(files) != len(contents):
        raise tag_is_taken(ref)
    for content in contents:
        file = files.get(content.path)
        if file is None or file.size != content.size:
            raise tag_is_taken(ref)
        if file.sha256 and content.sha256 and file.sha256 != content.sha256:
            raise tag_is_taken(ref)


def bind_commit(store: Store, repo: Repo, manifest: Manifest, *, move: bool = False) -> str:
    """Bind a snapshot's commit, unless that would hide files. Returns what it now names."""

    def may_replace(old: Manifest | None) -> bool:
        return move or old is None or covers(manifest, old)

    key = layout.commit_key(repo, manifest.commit)
    bound = _point(store, repo, key, manifest.id, may_replace)
    if bound == manifest.id and store.stat(layout.retired_key(repo, bound)):
        store.delete(layout.retired_key(repo, bound))
    return bound


def bind_ref(
    store: Store, ref: Ref, snapshot: str, may_replace: Callable[[Manifest | None], bool]
) -> None:
    if _point(store, ref.repo, layout.ref_key(ref), snapshot, may_replace) != snapshot:
        raise tag_is_taken(ref)


def bind(store: Store, ref: Ref, manifest: Manifest, *, move: bool = False) -> None:
    """Name a stored snapshot: its commit, then the ref."""

    def may_replace(old: Manifest | None) -> bool:
        return move or (old is not None and _differs_only_in_hub_details(manifest, old))

    current = manifest_at(store, layout.ref_key(ref))
    if current and not may_replace(current):
        raise tag_is_taken(ref)
    bind_commit(store, ref.repo, manifest, move=move)
    try:
        bind_ref(store, ref, manifest.id, may_replace)
    except Conflict:
        retire(store, ref.repo, manifest.id)  # or its commit would keep it for ever
        raise
    # Again, as an `rm` of another tag may have taken the commit before it could see this ref.
    if bind_commit(store, ref.repo, manifest) != manifest.id:
        shown = manifest_at(store, layout.commit_key(ref.repo, manifest.commit))
        if shown and not covers(shown, manifest):
            log.warning(
                "the hub/ view of %s keeps the other files that its commit was published with; "
                "publish both sets together, or pass --move",
                ref,
            )


def _differs_only_in_hub_details(one: Manifest, other: Manifest) -> bool:
    return one.commit == other.commit and covers(one, other) and covers(other, one)


def _point(
    store: Store,
    repo: Repo,
    key: str,
    snapshot: str,
    may_replace: Callable[[Manifest | None], bool],
) -> str:
    """Point `key` at a snapshot if it is free or `may_replace` agrees. Returns what it names."""
    for _ in range(_SWAP_ATTEMPTS):
        stored, old, manifest = None, "", None
        try:
            stored = store.read(key, MAX_POINTER_BYTES)
            old = decode_pointer(key, stored)
            if old == snapshot:
                return old
            manifest = store.read_manifest(old)
        except (NotFound, Corrupt):
            pass
        except Invalid:
            if stored is None:  # too large to be a pointer
                if not may_replace(None):
                    return ""
                store.delete(key)
        if stored is not None and not may_replace(manifest):
            return old
        if old:
            retire(store, repo, old)
        with suppress(Conflict):
            store.swap(key, stored, encode_pointer(snapshot))
            return snapshot
    raise Conflict(f"other writers keep changing {store.location}/{key}; try again")
