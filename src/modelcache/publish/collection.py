"""`gc`: delete what nothing needs.

Everything is read before anything is deleted, so a failed listing or an unreadable root costs
nothing. Deletion then runs against the order of writing (commits, manifests, blobs), so that a
killed run leaves no name that points at a hole.
"""

import time
from collections.abc import Collection
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from posixpath import basename

import msgspec

from modelcache.errors import Corrupt, Invalid, NotFound
from modelcache.publish import inventory, leases, naming
from modelcache.publish.hints import read_hint
from modelcache.publish.job import LARGE_WIDTH, SMALL_WIDTH, Job
from modelcache.snapshot import layout
from modelcache.sources import Entry, Store

KEEP_SECONDS = 7 * 86400
WAIT_SECONDS = 60
# Write-through takes no lease, so on a volume only age tells that a temporary file is dead.
_ABANDONED_SECONDS = 3600


class Collected(msgspec.Struct):
    dry_run: bool = False
    snapshots: list[str] = []
    blobs: int = 0
    temporary_files: int = 0
    bytes: int = 0
    kept_snapshots: int = 0
    retired_snapshots: int = 0
    """Of those kept, the ones that are only waiting out their time."""
    unlisted_blobs: int = 0
    """Left alone on a volume, since they may be another program's."""


def collect(
    store: Store,
    *,
    keep_seconds: float = KEEP_SECONDS,
    unlisted: bool = False,
    dry_run: bool = False,
    wait: float = WAIT_SECONDS,
    job: Job | None = None,
) -> Collected:
    """Collect an origin or a volume. `unlisted` takes a volume's blobs that no manifest names."""
    marker = store.read_marker()
    if marker is None:
        raise NotFound(f"{store.location} has no {layout.MARKER}, so gc cannot tell what is needed")
    if marker.role == "cas":
        raise Invalid(f"{store.location} is a node's cache, which bounds itself; use evict")
    is_origin = marker.role == "origin"
    with nullcontext() if dry_run else leases.hold(store, "gc", wait) as lease:
        now = lease.store_time if lease else time.time()
        sweep = _Sweep(store, job or Job(), Collected(dry_run), lease)
        try:
            stale_commits, stale_records = sweep.find_roots(now - keep_seconds)
        except (NotFound, Invalid, Corrupt) as error:
            raise type(error)(f"gc deleted nothing: {error}; verify lists what to mend") from None
        sweep.find_garbage(
            take_unlisted=unlisted or is_origin,
            abandoned=float("inf") if is_origin else now - _ABANDONED_SECONDS,
        )
        if not dry_run:
            sweep.delete(stale_commits, *sweep.garbage, stale_records)
            if is_origin:
                store.abort_uploads((layout.BLOBS, layout.SNAPSHOTS, layout.TEMPORARY))
    return sweep.result


@dataclass
class _Sweep:
    store: Store
    job: Job
    result: Collected
    lease: leases.Lease | None = None
    manifests: dict[str, Entry] = field(default_factory=dict)
    commit_of_kept: dict[str, str] = field(default_factory=dict)
    needed: set[bytes] = field(default_factory=set)
    garbage: list[list[str]] = field(default_factory=list)

    def keep(self, snapshots: Collection[str], *, required: bool) -> None:
        def mark(snapshot: str) -> None:
            with suppress(*(() if required else (NotFound,))):
                manifest = self.store.read_manifest(snapshot)
                self.needed.update(map(bytes.fromhex, inventory.digests_of(manifest)))
                self.commit_of_kept[snapshot] = manifest.commit

        self.job.each(mark, set(snapshots) - self.commit_of_kept.keys(), LARGE_WIDTH)

    def find_roots(self, horizon: float) -> tuple[list[str], list[str]]:
        """Keep what is named or lately was. Returns the commits and retirements that are over."""
        self.manifests = inventory.manifests(self.store)
        refs = inventory.pointers(self.store, layout.REFS, self.job)
        commits = inventory.pointers(self.store, layout.COMMITS, self.job)
        records = self.store.walk(layout.RETIRED)
        retired = {(inventory.repo_path(e.key), basename(e.key)): e for e in records}
        # A commit that was never retired is a name in its own right, as `import` leaves them.
        owned = {key: (inventory.repo_path(key), snapshot) for key, snapshot in commits.items()}
        tagged = {(inventory.repo_path(key), snapshot) for key, snapshot in refs.items()}
        named = tagged | (set(owned.values()) - retired.keys())
        self.keep({snapshot for _, snapshot in named}, required=True)
        in_use = len(self.commit_of_kept)

        recent = {name for name, record in retired.items() if record.modified > horizon}
        self.keep({snapshot for _, snapshot in recent}, required=False)
        # With no name and no record: read by its id, or its ref was deleted by hand.
        nameless = self.manifests.keys() - {snapshot for _, snapshot in retired}
        self.keep({s for s in nameless if self.manifests[s].modified > horizon}, required=False)
        self.result.retired_snapshots = len(self.commit_of_kept) - in_use

        # A commit may be bound to a superset of the snapshot that keeps it alive.
        alive = {(repo, self.commit_of_kept.get(snapshot)) for repo, snapshot in named | recent}
        staying = {
            key: name
            for key, name in owned.items()
            if name in named or (name[0], basename(key)) in alive
        }
        self.keep({snapshot for _, snapshot in staying.values()}, required=True)
        over = retired.keys() - recent - set(staying.values())
        return sorted(owned.keys() - staying.keys()), [retired[name].key for name in over]

    def find_garbage(self, *, take_unlisted: bool, abandoned: float) -> None:
        result = self.result
        result.kept_snapshots = len(self.commit_of_kept)
        result.snapshots = sorted(self.manifests.keys() - self.commit_of_kept.keys())
        ours: set[str] = set()
        for snapshot in () if take_unlisted else result.snapshots:
            if manifest := naming.manifest_of(self.store, snapshot):
                ours.update(inventory.digests_of(manifest))
        blobs = []
        for digest, entry in inventory.blobs(self.store):
            if bytes.fromhex(digest) in self.needed:
                continue
            if take_unlisted or digest in ours:
                blobs.append(entry)
            else:
                result.unlisted_blobs += 1
        temporary = [e for e in self.store.walk(layout.TEMPORARY) if e.modified < abandoned]
        result.blobs, result.temporary_files = len(blobs), len(temporary)
        for entries in ([self.manifests[s] for s in result.snapshots], blobs, temporary):
            result.bytes += sum(entry.size for entry in entries)
            self.garbage.append([entry.key for entry in entries])
        self.garbage.append(self._stale_hints())

    def _stale_hints(self) -> list[str]:
        stale = []

        def look(entry: Entry) -> None:
            spec = read_hint(self.store, entry.key)
            if spec is None or bytes.fromhex(spec.blob) not in self.needed:
                stale.append(entry.key)

        self.job.each(look, self.store.walk(layout.HINTS), SMALL_WIDTH)
        return stale

    def delete(self, *stages: list[str]) -> None:
        def delete(key: str) -> None:
            if self.lease:
                self.lease.check()
            self.store.delete(key)

        for keys in stages:
            self.job.each(delete, keys, min(SMALL_WIDTH, len(keys)))
