"""`import`: every repo of a Hugging Face cache becomes snapshots, under its commits and refs."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from posixpath import basename

import msgspec

from modelcache.errors import Conflict, Corrupt, Invalid, NotFound
from modelcache.publish import naming
from modelcache.publish.cache_tree import CacheTree
from modelcache.publish.cached_repo import CachedRepo
from modelcache.publish.job import Job
from modelcache.publish.leases import Lease
from modelcache.publish.writer import Writer
from modelcache.snapshot import layout
from modelcache.snapshot.manifest import Manifest
from modelcache.snapshot.refs import Ref, Repo
from modelcache.sources import Entry, Store

SETTLE_SECONDS = 300


class Adopted(msgspec.Struct):
    repo: str
    commit: str
    snapshot: str
    tags: list[str]


class LeftOut(msgspec.Struct):
    name: str
    reason: str


class Report(msgspec.Struct):
    imported: list[Adopted] = []
    unchanged: list[Adopted] = []
    incomplete: list[LeftOut] = []
    """Half-synced: a later run takes them."""
    failed: list[LeftOut] = []
    """Someone has to look at these."""
    uploaded_bytes: int = 0


@dataclass(frozen=True)
class Options:
    settle: float = SETTLE_SECONDS
    filtered: bool = False
    move: bool = False
    repair: bool = False


def import_cache(
    store: Store, tree: CacheTree, options: Options | None = None, job: Job | None = None
) -> Report:
    """Adopt what is new and whole. One bad snapshot does not hold up the others."""
    options = options or Options()
    folders = tree.folders()
    with naming.writing(store) as lease:
        run = _Import(store, Writer(store, job, repair=options.repair), lease, options)
        for folder in folders:
            with run.reporting(basename(folder)):
                run.adopt_repo(Repo.from_hub_folder(basename(folder)), CachedRepo(tree, folder))
        lease.check()
    run.report.uploaded_bytes = run.writer.uploaded_bytes
    return run.report


@dataclass
class _Import:
    store: Store
    writer: Writer
    lease: Lease
    options: Options
    report: Report = field(default_factory=Report)

    @contextmanager
    def reporting(self, name: str) -> Iterator[None]:
        try:
            yield
        except NotFound as error:
            self.report.incomplete.append(LeftOut(name, str(error)))
        except (Invalid, Corrupt, Conflict) as error:
            self.lease.check()
            self.report.failed.append(LeftOut(name, str(error)))

    def adopt_repo(self, repo: Repo, cached: CachedRepo) -> None:
        adopted: dict[str, tuple[Manifest, Adopted]] = {}
        for commit in sorted(cached.commits):
            with self.reporting(f"{repo}@{commit}"):
                adopted[commit] = self._adopt_commit(repo, cached, commit)
        for tag in sorted(cached.tags):
            with self.reporting(f"{repo}:{tag}"):
                commit = cached.commit_of(tag)
                if commit not in cached.commits:
                    raise NotFound(f"snapshots/{commit} is missing; rclone needs -l to copy it")
                if commit in adopted:
                    manifest, entry = adopted[commit]
                    self._follow(Ref(repo, tag), manifest, cached)
                    entry.tags.append(tag)

    def _adopt_commit(
        self, repo: Repo, cached: CachedRepo, commit: str
    ) -> tuple[Manifest, Adopted]:
        options, outcome = self.options, self.report.unchanged
        manifest = earlier = naming.manifest_at(self.store, layout.commit_key(repo, commit))
        known = earlier is not None and _has_all(earlier, cached.commits[commit])
        if manifest is None or not known or options.repair:
            job, hub = self.writer.job, cached.hub(commit)
            contents = cached.contents(commit, job, options.settle, filtered=options.filtered)
            built = self.writer.snapshot(contents, hub=hub, earlier=earlier)
            if manifest is None or not known:
                manifest, outcome = built, self.report.imported
        self.lease.check()
        if naming.bind_commit(self.store, repo, manifest, move=options.move) != manifest.id:
            raise Conflict("the origin has this commit with other files; pass --move to replace it")
        outcome.append(Adopted(str(repo), commit, manifest.id, []))
        return manifest, outcome[-1]

    def _follow(self, ref: Ref, manifest: Manifest, cached: CachedRepo) -> None:
        """A tag follows the cache only from one of the cache's own commits."""

        def may_replace(old: Manifest | None) -> bool:
            if self.options.move or old is None:
                return self.options.move
            if old.commit == manifest.commit:
                return naming.covers(manifest, old)
            return old.commit in cached.commits

        self.lease.check()
        naming.bind_ref(self.store, ref, manifest.id, may_replace)


def _has_all(manifest: Manifest, entries: dict[str, Entry]) -> bool:
    """A commit never changes, so the listing alone tells whether it has anything new."""
    sizes = {file.path: file.size for file in manifest.files()}
    return all(
        path in sizes and (CacheTree.is_link(entry) or entry.size == sizes[path])
        for path, entry in entries.items()
    )
