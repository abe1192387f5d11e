"""`rm`: take names away. The content stays, retired, until `gc` may have it."""

from contextlib import suppress
from posixpath import basename

import msgspec

from modelcache.errors import Conflict, NotFound
from modelcache.publish import inventory, naming
from modelcache.snapshot import layout
from modelcache.snapshot.refs import Ref, Repo, encode_pointer, is_commit
from modelcache.sources import Store


class Removed(msgspec.Struct):
    removed: list[str] = []
    retired: list[str] = []
    """The snapshots that lost a name."""
    untagged_commits: list[str] = []
    """Imported commits that keep a repo in being after its last tag."""


def remove(store: Store, target: Ref | str) -> Removed:
    """Remove a tag, a commit (as `org/name:<commit>`), or every name of a snapshot id."""
    if store.read_marker() is None:
        raise NotFound(f"{store.location} has no {layout.MARKER}; check --origin")
    with naming.writing(store):
        result = Removed()
        keys = _keys_of_ref(store, target) if isinstance(target, Ref) else _keys_of(store, target)
        for key in keys:
            _remove_name(store, key, result)
        for repo in {_repo_of(key) for key in keys}:
            _tidy_commits(store, repo, result)
    return result


def _repo_of(key: str) -> Repo:
    return Repo(*inventory.repo_path(key).split("/"))


def _ref_of(key: str) -> Ref:
    return Ref.from_path(key.partition("/")[2])


def _keys_of_ref(store: Store, ref: Ref) -> list[str]:
    tags = inventory.pointer_keys(store, f"{layout.REFS}{ref.repo.path}/")
    if layout.ref_key(ref) in tags:
        return [layout.ref_key(ref)]
    if is_commit(ref.tag) and store.stat(key := layout.commit_key(ref.repo, ref.tag)):
        if holder := _tagged_commits(store, ref.repo).get(ref.tag):
            raise Conflict(f"{_ref_of(min(holder))} is at that commit; remove the tag instead")
        return [key]
    others = "; its tags are " + ", ".join(_ref_of(key).tag for key in tags[:10]) if tags else ""
    raise NotFound(f"{ref} is not in {store.location}{others}")


def _keys_of(store: Store, snapshot: str) -> list[str]:
    keys = inventory.pointer_keys(store, layout.REFS) + inventory.pointer_keys(
        store, layout.COMMITS
    )
    keys = [key for key in keys if naming.snapshot_at(store, key) == snapshot]
    if not keys:
        raise NotFound(f"nothing in {store.location} names snapshot {snapshot}")
    return keys


def _remove_name(store: Store, key: str, result: Removed) -> None:
    if snapshot := naming.snapshot_at(store, key):
        naming.retire(store, _repo_of(key), snapshot)
        if snapshot not in result.retired:
            result.retired.append(snapshot)
    store.delete(key)
    result.removed.append(str(_ref_of(key)))


def _tagged_commits(store: Store, repo: Repo) -> dict[str, dict[str, str]]:
    """For each commit that has tags, the snapshot of each tag's key."""
    commits: dict[str, dict[str, str]] = {}
    for key in inventory.pointer_keys(store, f"{layout.REFS}{repo.path}/"):
        if manifest := naming.manifest_at(store, key):
            commits.setdefault(manifest.commit, {})[key] = manifest.id
    return commits


def _tidy_commits(store: Store, repo: Repo, result: Removed) -> None:
    """Drop the commits that only the removed names held, and leave every tag its commit."""
    tagged = _tagged_commits(store, repo)
    retired = {basename(entry.key) for entry in store.walk(f"{layout.RETIRED}{repo.path}/")}
    manifests = (naming.manifest_of(store, snapshot) for snapshot in result.retired)
    just_removed = {manifest.commit for manifest in manifests if manifest}
    for key in inventory.pointer_keys(store, f"{layout.COMMITS}{repo.path}/"):
        commit, snapshot = basename(key), naming.snapshot_at(store, key)
        if commit in tagged:
            if snapshot in result.retired and snapshot not in tagged[commit].values():
                with suppress(Conflict):
                    heir = min(tagged[commit].values())
                    store.swap(key, encode_pointer(snapshot), encode_pointer(heir))
        elif commit in just_removed or (not tagged and (snapshot is None or snapshot in retired)):
            if snapshot and snapshot not in result.retired:
                naming.retire(store, repo, snapshot)
            store.delete(key)
        elif not tagged:
            result.untagged_commits.append(f"{repo}:{commit}")
    # Listed again, since a publish beside this one may have just tagged a dropped commit.
    for commit, tags in _tagged_commits(store, repo).items():
        if not store.stat(key := layout.commit_key(repo, commit)):
            with suppress(Conflict):
                store.swap(key, None, encode_pointer(min(tags.values())))
