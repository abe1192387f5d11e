"""The cache of one node, assembled: what the worker, the control API and `pull` all stand on."""

import logging
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from modelcache import host
from modelcache.cache.cas import Cas
from modelcache.cache.catalog import Catalog
from modelcache.cache.content import Content
from modelcache.cache.events import TICK_SECONDS, Events
from modelcache.cache.index import Index, Snapshot, Usage
from modelcache.cache.ledger import Item, Ledger
from modelcache.cache.pins import Pin, Pins
from modelcache.cache.questions import blocking
from modelcache.cache.state import State
from modelcache.errors import Conflict, Corrupt, Invalid, NoRoom, NotFound
from modelcache.settings import Settings, parse_size
from modelcache.snapshot import layout
from modelcache.snapshot.digests import BlobSpec, is_digest
from modelcache.snapshot.refs import Ref, parse_target
from modelcache.sources.registry import Registry
from modelcache.threads import repeat, spawn
from modelcache.tiers import Budget, cap_for
from modelcache.warning import warn_on_failure

log = logging.getLogger(__name__)

SETTINGS_OWNER = "settings"
HOLD_OWNER = "fill:"
_HOLD_SECONDS = 7 * 86400
_UPKEEP_SECONDS = 2
_RECONCILE_SECONDS = 3600
_FILL_ATTEMPTS = 3
_ONLY_UNDER_NAME = """
    SELECT name, blob, bytes FROM snapshots JOIN needs ON snapshot = serial JOIN stored USING (blob)
    WHERE id = ?1 AND NOT EXISTS (
        SELECT 1 FROM needs AS other JOIN snapshots AS holder ON holder.serial = other.snapshot
        WHERE other.blob = needs.blob AND (holder.public
            OR holder.id IN (SELECT snapshot FROM private_names AS named WHERE named.name != ?2)))
"""


class Unwanted(Conflict):
    """A fill stopped, because its snapshot lost its last pin."""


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
        self.registry = Registry(
            settings, budget.connections, run_dir and run_dir / "sources.json", session or ""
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
        self._exposing = threading.Lock()
        self._reconciled_at: float | None = None
        repeat("events", TICK_SECONDS, self.events.tick, self._closed)

    def start_upkeep(self) -> None:
        """The background duties of the one worker on this cache."""
        for pin in self.pins.all():
            undeclared = pin.owner == SETTINGS_OWNER and pin.target not in self._declared
            if undeclared or pin.owner.startswith(HOLD_OWNER):
                self.pins.remove(pin.target, pin.owner)
        interval, closed = self.settings.scrub_interval, self._closed
        spawn("learn-orgs", self.catalog.learn_orgs)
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

    def reconcile_if_due(self) -> None:
        """For a cache that has no worker to look after it."""
        last = self.state.value("SELECT value FROM facts WHERE name = 'reconciled'") or 0
        if abs(time.time() - last) > _RECONCILE_SECONDS or self.cas.looks_wiped():
            self.state.run("REPLACE INTO facts VALUES ('reconciled', ?)", time.time())
            self.cas.reconcile()

    def _keep_pins_local(self) -> None:
        """Declared pins follow their refs, and every pin is filled again if it was lost."""
        for name, target in self._declared.items():
            with warn_on_failure(log, f"cannot pin {name}"):
                pin = Pin(name, SETTINGS_OWNER, self.resolve(target).id)
                if pin not in self.pins.all():
                    self.pins.add(pin)
        for pin in self.pins.all():
            snapshot = self.index.find(pin.snapshot)
            wanted = snapshot and not pin.owner.startswith(HOLD_OWNER)
            if snapshot and wanted and not self.index.usage(snapshot.serial).complete:
                with warn_on_failure(log, f"cannot fill the pin of {pin.target}"):
                    self.fill(snapshot, pin.target)

    def resolve(self, target: Ref | str) -> Snapshot:
        """The snapshot that a ref names now, or the one with this id."""
        timeout, id = self.settings.read_timeout, target
        if isinstance(target, Ref):
            key = layout.ref_key(target)
            self.catalog.forget(key)
            if not (found := blocking(lambda: self.catalog.pointer(key), timeout)):
                raise NotFound(f"{target} is not in the origin; see `modelcache doctor {target}`")
            id = found
        if snapshot := blocking(lambda: self.catalog.snapshot(str(id)), timeout):
            return snapshot
        if isinstance(target, Ref):
            raise Corrupt(f"{target} names snapshot {id}, which is missing; publish it again")
        raise NotFound(f"the origin has no snapshot {id}")

    def resolve_cached(self, target: Ref | str) -> Snapshot:
        """What a ref named when this node last used it, even if it has since moved or gone."""
        id = self.catalog.copy_of(layout.ref_key(target)) if isinstance(target, Ref) else target
        snapshot = self.index.find(id or "")
        return snapshot if snapshot and snapshot.public else self.resolve(target)

    def usage(self, id: str) -> Usage:
        snapshot = self.index.find(id)
        return self.index.usage(snapshot.serial) if snapshot else Usage(0, 0, False)

    def pin(self, pin: Pin) -> None:
        _check_owner(pin.owner)
        self.pins.add(pin)

    def unpin(self, target: Ref | str, owner: str) -> tuple[bool, list[str]]:
        """Whether there was such a pin, and who else holds one. This needs no source."""
        _check_owner(owner)
        names = [str(target)]
        if isinstance(target, Ref) and (id := self.catalog.copy_of(layout.ref_key(target))):
            names.append(id)
        removed = self.pins.remove(names[0], owner)
        if not removed and any(pin[:2] == (names[-1], owner) for pin in self.pins.all()):
            removed = self.pins.remove(names[-1], owner)
        others = {p.owner for p in self.pins.all() if p.target in names or p.snapshot in names}
        return removed, sorted(other for other in others if not other.startswith(HOLD_OWNER))

    def hold(self, snapshot: Snapshot, name: str, seconds: float = _HOLD_SECONDS) -> Pin:
        """Pin for the length of some work. Raises `NoRoom` up front if it cannot fit."""
        pin = Pin(name, HOLD_OWNER + uuid.uuid4().hex, snapshot.id, time.time() + seconds)
        self.pins.add(pin)
        return pin

    def fill(self, snapshot: Snapshot, name: str) -> None:
        """Return once every file is whole in the CAS and checked. The caller holds a pin."""
        self.events.began(snapshot.id, name)
        try:
            for _ in range(_FILL_ATTEMPTS):
                self.content.fill(self._while_pinned(snapshot, name), snapshot.id)
                if self._confirm(snapshot):
                    self.events.report(snapshot.id)
                    return
            raise NoRoom(f"{name} keeps vanishing from {self.cas.root}; check that disk")
        except NoRoom as error:
            self.events.failed(snapshot.id, error)
            raise

    def _while_pinned(self, snapshot: Snapshot, name: str) -> Iterator[BlobSpec]:
        for entry in self.index.files(snapshot.serial):
            if not self.pins.on(snapshot.id):
                raise Unwanted(f"{name} was unpinned, or its pin expired, before it was all local")
            yield entry.spec

    def _confirm(self, snapshot: Snapshot) -> bool:
        checker, present = self.content.checker, True
        for entry in self.index.files(snapshot.serial):
            if (spec := entry.spec).size:
                if spec.table and not checker.trusted(spec):
                    checker.check(spec)
                present &= self.cas.confirm(spec)
        return present

    def evict(self, snapshot: Snapshot, name: str) -> int:
        """Drop the blobs that no pin or open file needs. Returns the bytes freed."""
        if owners := self.pins.on(snapshot.id):
            if all(owner.startswith(HOLD_OWNER) for owner in owners):
                raise Conflict(f"{name} is being prefetched; evict it when that ends")
            raise Conflict(f"{name} is pinned by {', '.join(map(repr, owners))}; unpin it first")
        return self._drop(self.cas.ledger.evictable_of(snapshot.serial))

    def expose(self, name: str, id: str) -> None:
        """Serve a snapshot of the private store under an unlisted name."""
        if "/" in name or name in (".", "..") or not name.isprintable() or len(name.encode()) > 255:
            raise Invalid(f"{name!r} is not a file name")
        if not is_digest(id):
            raise Invalid(f"{id!r} is not a snapshot id")
        with self._exposing:
            if self.catalog.exposed(name) not in (None, id):
                raise Conflict(f"{name} already names another snapshot; withdraw it first")
            self.catalog.expose(name, id)

    def if_exposed(self, id: str) -> Snapshot | None:
        exposed = self.state.value("SELECT 1 FROM private_names WHERE snapshot = ?", id)
        return self.index.find(id) if exposed else None

    def withdraw(self, name: str, drop: bool) -> int:
        """Returns the bytes freed by `drop`, which spares what other snapshots need."""
        with self._exposing:
            id = self.catalog.exposed(name)
            rows = self.state.rows(_ONLY_UNDER_NAME, id, name) if drop else []
            # Blobs first, so that a call that is cut short can be repeated.
            freed = self._drop(list(map(Item._make, rows)))
            self.catalog.withdraw(name)
        return freed

    def _drop(self, items: list[Item]) -> int:
        self.cas.evict(items)
        self.events.report_evictions()
        return sum(item.bytes for item in items)

    def close(self) -> None:
        self._closed.set()
        for part in (self.content, self.catalog, self.registry):
            part.close()


def _check_owner(owner: str) -> None:
    if owner == SETTINGS_OWNER:
        raise Invalid(f"the pins of {owner!r} follow the `pin` setting; change that instead")
    if owner.startswith(HOLD_OWNER) or not owner.isprintable():
        raise Invalid(f"{owner!r} cannot own a pin; give another --owner")
