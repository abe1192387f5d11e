"""Builds a node's cache out of its parts. The worker and `pull` both stand on this."""

import random
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import trio

from modelcache import host
from modelcache.cas.cas import Cas
from modelcache.cas.checker import Checker
from modelcache.cas.ledger import Ledger
from modelcache.cas.reading import Reading
from modelcache.catalog.catalog import Catalog, Mirror
from modelcache.catalog.copies import Copies
from modelcache.catalog.names import Names
from modelcache.catalog.snapshots import Snapshots
from modelcache.fill.batches import Batches
from modelcache.fill.driver import Driver
from modelcache.fill.finishing import Finishing
from modelcache.fill.planner import Planner
from modelcache.fill.shelf import Shelf
from modelcache.fill.statistics import Statistics
from modelcache.fill.tunables import Tunables
from modelcache.fill.write_through import WriteThrough
from modelcache.keeper.client import KeeperLink
from modelcache.settings import Settings, format_size, parse_size
from modelcache.snapshot.digests import CHUNK_SIZE
from modelcache.snapshot.signatures import Trust
from modelcache.sources.registry import Registry
from modelcache.tasks import Doorway, open_background
from modelcache.tiers import Budget, cap_for
from modelcache.transfer.pool import Fetchers
lazy from modelcache.daemon.http import listen_tcp
lazy from modelcache.peers.fleet import Fleet

_IN_MEMORY = ("tmpfs", "ramfs")
_MIN_WINDOW = 4
# A dataclass evaluates its annotations, and a node without peers must not import their HTTP server.
type _FleetIfAny = Fleet | None


def memory_cap(settings: Settings) -> int:
    """The tier's cap or its override, unless the cgroup's limit is tighter."""
    gpus = host.count_gpus() if settings.gpus is None else settings.gpus
    cap = parse_size(settings.memory_cap) if settings.memory_cap else cap_for(gpus)
    return min(cap, host.cgroup_memory_limit() or cap)


@dataclass
class Node:
    settings: Settings
    budget: Budget
    tunables: Tunables
    doorway: Doorway
    registry: Registry
    cas: Cas
    reading: Reading
    checker: Checker
    catalog: Catalog
    driver: Driver
    batches: Batches
    finishing: Finishing
    write_through: WriteThrough
    statistics: Statistics
    fleet: _FleetIfAny
    cache_notice: str | None
    """What is odd about the cache's disk, if anything is."""


def _size_the_cache(settings: Settings, cap: int) -> tuple[int, int, str | None]:
    """The cache's limit, how much of the memory cap it takes, and a notice if it is in memory."""
    limit, disk = (
        settings.cache_limit(),
        host.mount_holding(str(Path(settings.cache_dir).resolve())),
    )
    if not (disk and disk.fstype in _IN_MEMORY):
        return limit, 0, None
    notice, taken = f"it is on {disk.fstype}, which counts as this process's memory", 0
    if cgroup_limit := host.cgroup_memory_limit():
        limit = min(limit, cgroup_limit - cap + cap // 8)
        taken = max(limit - (cgroup_limit - cap), 0)
        notice += f", so it holds only {format_size(limit)}"
    return limit, taken, notice


def _join_fleet(
    settings: Settings, registry: Registry, tunables: Tunables, statistics: Statistics
) -> Fleet:
    listener = listen_tcp(settings.peer_listen) if settings.peer_listen else None
    return Fleet(settings, registry, tunables, statistics, listener)


@asynccontextmanager
async def open_node(
    settings: Settings, keeper: KeeperLink | None = None, mirror: Mirror | None = None
) -> AsyncIterator[Node]:
    """With a `keeper`, the node serves that mount. If any part of it dies, the block raises."""
    cap = memory_cap(settings)
    limit, taken, notice = _size_the_cache(settings, cap)
    has_peers = bool(keeper) and settings.has_peers
    serves_peers = has_peers and bool(settings.peer_listen)
    budget = Budget.for_cap(cap, host.cpu_limit(), settings.fetchers, taken, serves_peers)
    window = max(keeper.session.readahead // CHUNK_SIZE if keeper else 0, _MIN_WINDOW)
    tunables = Tunables(budget.connections, budget.socket_bytes, settings.read_timeout, window)
    trust = Trust.from_files(settings.trusted_key) if settings.trusted_key else None
    statistics, memory = Statistics(), budget.metadata_bytes
    with ExitStack() as parts:
        saved = Path(settings.run_dir, "sources.json") if keeper else None
        registry = Registry(settings, saved, keeper.session.id if keeper else "")
        parts.callback(registry.close)
        fleet = _join_fleet(settings, registry, tunables, statistics) if has_peers else None
        if fleet:
            parts.callback(fleet.close)
        planner = fleet.planner if fleet else Planner(tunables, statistics, random.Random())
        cas = Cas(
            settings.cache_dir, limit, ledger := Ledger(settings.state_path, settings.eviction)
        )
        copies, reading = Copies(settings.state_path), Reading(cas)
        checker = Checker(cas, max(budget.fetchers // 2, 2), statistics.count_damage)
        write_through = WriteThrough(cas, registry, copies, statistics, is_shared=has_peers)
        for part in (ledger, copies, checker, write_through):
            parts.callback(part.close)
        fetchers = Fetchers(budget, keeper.device if keeper else None)
        driver = Driver(
            *(planner, registry, fetchers, Shelf(cas), reading, checker, statistics),
            readers=budget.disk_readers,
        )
        parts.callback(driver.stop)
        async with open_background() as nursery:
            nursery.start_soon(_run_driver, driver)
            snapshots = Snapshots(nursery, registry, cas, memory // 2)
            if keeper:
                snapshots.on_fetching = driver.warm_up
            refresh, doorway = settings.refresh_interval, Doorway(nursery)
            names = Names(nursery, registry, copies, snapshots, trust, refresh, memory // 4)
            if fleet:
                fleet.start()
                nursery.start_soon(fleet.serve, driver, snapshots, doorway, budget)
            yield Node(
                *(settings, budget, tunables, doorway, registry, cas, reading, checker),
                catalog=Catalog(names, snapshots, copies, ledger, mirror, settings.read_timeout),
                driver=driver,
                batches=Batches(doorway, driver, checker),
                finishing=Finishing(driver, checker, write_through),
                write_through=write_through,
                statistics=statistics,
                fleet=fleet,
                cache_notice=notice,
            )


async def _run_driver(driver: Driver) -> None:
    await trio.to_thread.run_sync(driver.run, thread_name="driver", abandon_on_cancel=True)
