"""The cache of one node, assembled: what the worker, the control API and `pull` all stand on."""

import logging
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from modelcache import host
from modelcache.cache.cas import Cas
from modelcache.cache.catalog import Catalog
from modelcache.cache.content import Content
from modelcache.cache.events import TICK_SECONDS, Events
from modelcache.cache.index import Index, Snapshot
from modelcache.cache.ledger import Ledger
from modelcache.cache.pins import Pin, Pins
from modelcache.cache.questions import blocking
from modelcache.cache.state import State
from modelcache.errors import Conflict, Corrupt, ModelcacheError, NoRoom, NotFound
from modelcache.settings import Settings, parse_size
from modelcache.snapshot import layout
from modelcache.snapshot.refs import Ref, parse_target
from modelcache.sources.registry import Registry
from modelcache.threads import repeat
from modelcache.tiers import Budget, cap_for

log = logging.getLogger(__name__)

SETTINGS_OWNER = "settings"
_HOLD_OWNER = "fill:"
_HOLD_SECONDS = 6 * 3600
_UPKEEP_SECONDS = 2
_RECONCILE_SECONDS = 3600
_FILL_ATTEMPTS = 3


def memory_cap(settings: Settings) -> int:
    """The tier's cap or its override, unless the cgroup's limit is tighter."""
    gpus = host.count_gpus() if settings.gpus is None else settings.gpus
    cap = parse_size(settings.memory_cap) if settings.memory_cap else cap_for(gpus)
    return min(cap, host.cgroup_memory_limit() or cap)


class Node:
    """Every call blocks. A worker passes its mount's `session` and `readahead`."""

    def __init__(self, settings: Settings, session: str | None = None, readahead: int = 0) -> None:
        self.settings = settings
        self.budget = budget = Budget.for_cap(memory_cap(settings))
        run_dir = Path(settings.run_dir) if session else None
        lanes = budget.connections // 4
        self.registry = Registry(
            settings, lanes, run_dir and run_dir / "sources.json", session or ""
        )
        self.state = state = State(settings.state_path, run_dir and run_dir / "state.db")
        self.cas = Cas(settings.cache_dir, settings.cache_limit(), Ledger(state, settings.eviction))
        self.index = index = Index(state)
        self.catalog = catalog = Catalog(
            state, index, self.registry, settings.refresh_interval, budget.metadata_bytes // 2
        )
        self.events = Events(index, catalog)
        self.pins = Pins(state, self.cas)
        self.content = Content(
            *(self.cas, self.registry, catalog, index, self.events, budget),
            *(settings.read_timeout, readahead),
        )
        self.statistics = self.content.statistics
        self._declared = {str(target): target for target in map(parse_target, settings.pin)}
        self._closed = threading.Event()
        self._reconciled_at: float | None = None
        repeat("events", TICK_SECONDS, self.events.tick, self._closed)

    def start_upkeep(self) -> None:
        """The background duties of the one worker on this cache."""
        for pin in self.pins.all():
            undeclared = pin.owner == SETTINGS_OWNER and pin.target not in self._declared
            if undeclared or pin.owner.startswith(_HOLD_OWNER):
                self.pins.remove(pin.target, pin.owner)
        interval, closed = self.settings.scrub_interval, self._closed
        repeat("upkeep", _UPKEEP_SECONDS, self._upkeep, closed)
        repeat("pins", self.catalog.keep_seconds, self._keep_pins_local, closed)
        repeat(
            "scrub", min(interval, 60), lambda: self.content.checker.scrub(interval, closed), closed
        )

    def _upkeep(self) -> None:
        self.state.return_home()
        self.content.blobs.let_go()
        last = self._reconciled_at
        if last is None or time.monotonic() - last > _RECONCILE_SECONDS or self.cas.looks_wiped():
            self._reconciled_at = time.monotonic()
            self.cas.reconcile()

    def _keep_pins_local(self) -> None:
        """Declared pins follow their refs, and every pin is filled again if it was lost."""
        for name, target in self._declared.items():
            with _logging_failure(f"cannot pin {name}"):
                pin = Pin(name, SETTINGS_OWNER, self.resolve(target).id)
                if pin not in self.pins.all():
                    self.pins.add(pin)
        for pin in self.pins.all():
            snapshot = self.index.find(pin.snapshot)
            wanted = snapshot and not pin.owner.startswith(_HOLD_OWNER)
            if snapshot and wanted and not self.index.usage(snapshot.serial).complete:
                with _logging_failure(f"cannot fill the pin of {pin.target}"):
                    self.fill(snapshot, pin.target)

    def resolve(self, target: Ref | str) -> Snapshot:
        """The snapshot that a ref names now, or the one with this id."""
        timeout, id = self.settings.read_timeout, target
        if isinstance(target, Ref):
            key = layout.ref_key(target)
            self.catalog.forget(key)
            if not (found := blocking(lambda: self.catalog.pointer(key), timeout)):
                raise NotFound(f"the origin has no {target}; see `modelcache doctor {target}`")
            id = found
        if snapshot := blocking(lambda: self.catalog.snapshot(str(id)), timeout):
            return snapshot
        if isinstance(target, Ref):
            raise Corrupt(f"{target} names snapshot {id}, which is missing; publish it again")
        raise NotFound(f"the origin has no snapshot {id}")

    @contextmanager
    def holding(self, snapshot: Snapshot, name: str) -> Iterator[None]:
        """Pin for the length of some work. Raises `NoRoom` up front if it cannot fit."""
        pin = Pin(name, _HOLD_OWNER + uuid.uuid4().hex, snapshot.id, time.time() + _HOLD_SECONDS)
        self.pins.add(pin)
        try:
            yield
        finally:
            self.pins.remove(pin.target, pin.owner)

    def fill(self, snapshot: Snapshot, name: str) -> None:
        """Return once every file is whole in the CAS and checked. The caller holds a pin."""
        self.events.fetched(snapshot.id, ref=name)
        try:
            for _ in range(_FILL_ATTEMPTS):
                specs = (entry.spec for entry in self.index.files(snapshot.serial))
                self.content.fill(specs, snapshot.id)
                if self._confirm(snapshot):
                    self.events.report(snapshot.id)
                    return
            raise NoRoom(f"{name} keeps vanishing from {self.cas.root}; check that disk")
        except NoRoom as error:
            self.events.failed(snapshot.id, error)
            raise

    def _confirm(self, snapshot: Snapshot) -> bool:
        checker, present = self.content.checker, True
        for entry in self.index.files(snapshot.serial):
            if (spec := entry.spec).size:
                if spec.table and not checker.trusted(spec):
                    checker.check(spec)
                present &= self.cas.confirm(spec)
        return present

    def prefetch(self, snapshot: Snapshot, name: str) -> None:
        with self.holding(snapshot, name):
            self.fill(snapshot, name)

    def evict(self, snapshot: Snapshot, name: str) -> int:
        """Drop the blobs that no pin or open file needs. Returns the bytes freed."""
        if owners := [pin.owner for pin in self.pins.all() if pin.snapshot == snapshot.id]:
            if all(owner.startswith(_HOLD_OWNER) for owner in owners):
                raise Conflict(f"{name} is being prefetched; evict it when that ends")
            raise Conflict(f"{name} is pinned by {', '.join(map(repr, owners))}; unpin it first")
        items = self.cas.ledger.evictable_of(snapshot.serial)
        self.cas.evict(items)
        return sum(item.bytes for item in items)

    def close(self) -> None:
        self._closed.set()
        for part in (self.content, self.catalog, self.registry):
            part.close()


@contextmanager
def _logging_failure(what: str) -> Iterator[None]:
    try:
        yield
    except ModelcacheError as error:
        log.warning("%s: %s", what, error)
