"""What refs exist and what they name.

The origin is the authority. The node's copy, and then a volume's, serves only while the origin
fails, so cached models load in an outage and a stale volume cannot redirect a model. A call that
has to wait for a source raises `Pending`.
"""

import itertools
import logging
import threading
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from time import monotonic
from typing import Any, TypeVar

from modelcache.cache.index import Index, Snapshot
from modelcache.cache.questions import MISS_SECONDS, Pending, Question, Questions
from modelcache.cache.state import State
from modelcache.errors import Corrupt, Invalid, ModelcacheError, NotFound, Unavailable
from modelcache.snapshot import layout
from modelcache.snapshot.manifest import MAX_MANIFEST_BYTES, Manifest
from modelcache.snapshot.refs import KINDS, Ref
from modelcache.sources import Store
from modelcache.sources.registry import Registry
from modelcache.sources.source import Source
from modelcache.sources.store import TooLarge

log = logging.getLogger(__name__)

T = TypeVar("T")

# How long the origin may be silent before a copy is used. The first answer also loads boto3.
_PATIENCE_SECONDS, _FIRST_PATIENCE_SECONDS = 2, 5
_STALE_NOTICE_SECONDS = 60
# Larger manifests are held in memory one at a time.
_SMALL_MANIFEST_BYTES = 2 << 20
_MAX_ORGS = 3000
_LAST_CHARACTER = "\U0010ffff"


class Catalog:
    def __init__(
        self, state: State, index: Index, registry: Registry, refresh: float, memory: int
    ) -> None:
        self._state = state
        self._index = index
        self._registry = registry
        self.keep_seconds = refresh / 3
        """How long we, and then the kernel, may each believe a ref."""
        self._origin = Questions("ask-origin", 8, memory // 2)
        self._volumes = Questions("ask-volumes", 2, memory // 4)
        self._manifests = Questions("load-manifest", 3, memory // 4)
        self._large_manifest = threading.Lock()
        self._patience = _FIRST_PATIENCE_SECONDS
        self._stale_until = 0.0
        self._seen_orgs: set[str] = set()

    @property
    def serving_stale(self) -> bool:
        """Whether the latest ref came from a copy, because the origin failed."""
        return monotonic() < self._stale_until

    def pointer(self, key: str) -> str | None:
        """The snapshot that a ref or commit key names."""
        return self._ask(
            key,
            lambda store, _: _read_pointer(store, key),
            lambda: self.copy_of(key) or self._copy_by_way_of_a_ref(key),
            lambda snapshot: self._keep_copy(key, snapshot),
            self.keep_seconds,
        )

    def exists(self, prefix: str) -> bool:
        """Whether any key lies under a prefix."""

        def note(found: bool) -> None:
            if not found:
                self._seen_orgs.discard(prefix)
                self._state.run(f"DELETE FROM pointers WHERE {_UNDER}", *_bounds(prefix))

        return self._ask(
            ("exists", prefix),
            lambda store, _: store.has_any(prefix),
            lambda: bool(self._copies_under(prefix, limit=1)),
            note,
            self.keep_seconds,
        )

    def has_org(self, kind: str, org: str) -> bool:
        """One that was there last time is not waited for, which saves each load a round trip."""
        prefix = f"{layout.REFS}{kind}/{org}/"
        try:
            return self.exists(prefix)
        except Pending:
            if prefix in self._seen_orgs or self._copies_under(prefix, limit=1):
                return True
            raise

    def learn_orgs(self) -> None:
        def list_some(store: Store) -> None:
            for kind in KINDS:
                prefix = f"{layout.REFS}{kind}/"
                for name in itertools.islice(store.children(prefix), _MAX_ORGS // len(KINDS)):
                    self._seen_orgs.add(prefix + name)

        with suppress(ModelcacheError):
            self._registry.ref_origin().ask(list_some)

    def children(self, prefix: str) -> list[str]:
        """The names one level under a prefix."""

        def copies() -> list[str]:
            if prefix == layout.SNAPSHOTS:
                return [f"{snapshot}.json" for snapshot in self._index.public_ids()]
            return list({key.partition("/")[0] for key in self._copies_under(prefix)})

        return self._listing(
            ("children", prefix),
            lambda store: (name.rstrip("/") for name in store.children(prefix)),
            copies,
        )

    def keys(self, prefix: str) -> list[str]:
        """Every key under a prefix, without the prefix."""
        return self._listing(
            ("keys", prefix),
            lambda store: (entry.key.removeprefix(prefix) for entry in store.walk(prefix)),
            lambda: self._copies_under(prefix),
        )

    def _listing(
        self, key: Hashable, find: Callable[[Store], Iterable[str]], copy: Callable[[], list[str]]
    ) -> list[str]:
        def collect(store: Store, question: Question) -> list[str]:
            names = []
            for name in find(store):
                names.append(name)
                question.progressed()
            return names

        return self._ask(key, collect, copy, lambda _: None, MISS_SECONDS)

    def forget(self, key: str) -> None:
        """Make the next `pointer` ask the origin again."""
        self._origin.forget(key)

    def _ask(
        self,
        key: Hashable,
        find: Callable[[Store, Question], T],
        copy: Callable[[], T],
        note: Callable[[T], None],
        keep: float,
    ) -> T:
        def ask_origin(question: Question) -> T:
            source = self._registry.ref_origin()

            def find_for_certain(store: Store) -> T:
                if not (found := find(store, question)):
                    source.confirm_absence()
                return found

            note(found := source.ask(find_for_certain))
            self._patience, self._stale_until = _PATIENCE_SECONDS, 0
            return found

        def ask_volumes(question: Question) -> T | None:
            for volume in self._registry.active("volume"):
                with suppress(ModelcacheError):
                    if found := volume.ask(lambda store: find(store, question)):
                        return found
            return None

        origin = self._origin.ask(key, ask_origin, keep)
        found: Any = None
        if not origin.answered and not isinstance(origin.error, Invalid) and self._failing(origin):
            found = copy()
            if not found:
                volumes = self._volumes.ask(key, ask_volumes, keep)
                found = volumes.value if origin.error is None else volumes.result()
        if found:
            self._stale_until = monotonic() + _STALE_NOTICE_SECONDS
        answer: T = found or origin.result()
        return answer

    def _failing(self, question: Question) -> bool:
        if question.future.done() or self._origin.silence() > self._patience:
            return True
        if monotonic() - question.progress_at > 2 * self._patience:
            return True
        # A fault may be old news, so the origin still gets a moment to answer.
        with suppress(Unavailable):
            return bool(self._registry.ref_origin().known_problem) and self._origin.silence() > 0.2
        return True

    def copy_of(self, key: str) -> str | None:
        snapshot: str | None = self._state.value("SELECT snapshot FROM pointers WHERE key = ?", key)
        return snapshot

    def _copy_by_way_of_a_ref(self, key: str) -> str | None:
        """A model that was cached through its ref alone also loads by commit in an outage."""
        if not key.startswith(layout.COMMITS):
            return None
        repo, _, commit = key.removeprefix(layout.COMMITS).rpartition("/")
        snapshot: str | None = self._state.value(
            f"""SELECT id FROM pointers JOIN snapshots ON id = snapshot
            WHERE {_UNDER} AND hub_commit = ?""",
            *(*_bounds(f"{layout.REFS}{repo}/"), commit),
        )
        return snapshot

    def pointers_to(self, snapshot: str) -> list[str]:
        return self._state.column("SELECT key FROM pointers WHERE snapshot = ?", snapshot)

    def refs_to(self, snapshot: str) -> list[Ref]:
        keys = (key for key in self.pointers_to(snapshot) if key.startswith(layout.REFS))
        return [Ref.from_path(key.removeprefix(layout.REFS)) for key in keys]

    def _keep_copy(self, key: str, snapshot: str | None) -> None:
        if snapshot != self.copy_of(key):
            if snapshot:
                self._state.run("REPLACE INTO pointers VALUES (?, ?)", key, snapshot)
            else:
                self._state.run("DELETE FROM pointers WHERE key = ?", key)

    def _copies_under(self, prefix: str, limit: int = -1) -> list[str]:
        query = f"SELECT key FROM pointers WHERE {_UNDER} LIMIT ?"
        return [k.removeprefix(prefix) for k in self._state.column(query, *_bounds(prefix), limit)]

    def snapshot(self, id: str) -> Snapshot | None:
        """A published snapshot, indexed on first use."""
        found = self._index.find(id)
        if not (found and found.public):
            sources = self._registry.fill_order()[1:]
            key = id, self._state.losses
            self._manifests.ask(key, lambda _: self._load(id, sources, public=True), 1).result()
            found = self._index.find(id)
        return found if found and found.public else None

    def _load(self, id: str, sources: list[Source], public: bool) -> bool:
        failure: ModelcacheError | None = None
        if public and not self._registry.active("origin"):
            failure = Unavailable("no origin is in use")
        for source in sources:
            try:
                try:
                    self._index_from(source, id, _SMALL_MANIFEST_BYTES, public)
                except TooLarge:
                    with self._large_manifest:
                        self._index_from(source, id, MAX_MANIFEST_BYTES, public)
                return True
            except NotFound:
                pass
            except (Unavailable, Corrupt, Invalid) as error:
                # A copy without the traceback, which would keep the manifest in memory.
                failure = error.bare()
                log.warning("%s", failure)
        if failure:
            raise failure
        return False

    def _index_from(self, source: Source, id: str, limit: int, public: bool) -> None:
        data = source.ask(lambda store: store.read_manifest_bytes(id, limit))
        self._index.add(Manifest(data), public)

    def expose(self, name: str, id: str) -> Snapshot:
        """Serve a snapshot of the private store under an unlisted name. This blocks."""
        if not self._index.find(id):
            self._load(id, [self._registry.private], public=False)
        if not (snapshot := self._index.find(id)):
            raise NotFound(f"the private store has no snapshot {id}")
        self._state.run("INSERT OR IGNORE INTO private_names VALUES (?, ?)", name, id)
        self._state.flush()
        return snapshot

    def withdraw(self, name: str) -> None:
        self._state.run("DELETE FROM private_names WHERE name = ?", name)

    def exposed(self, name: str) -> str | None:
        id: str | None = self._state.value("SELECT snapshot FROM private_names WHERE name=?", name)
        return id

    def close(self) -> None:
        for questions in (self._origin, self._volumes, self._manifests):
            questions.close()


_UNDER = "key >= ? AND key < ?"


def _bounds(prefix: str) -> tuple[str, str]:
    return prefix, prefix + _LAST_CHARACTER


def _read_pointer(store: Store, key: str) -> str | None:
    with suppress(NotFound):
        return store.read_pointer(key)
    return None
