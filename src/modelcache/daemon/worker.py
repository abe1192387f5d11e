"""The worker: borrows the kernel connection and serves it. It may be killed at any moment."""

import functools
import importlib
import logging
import os
import resource
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import trio

from modelcache import host
from modelcache.catalog.pins import Pins
from modelcache.daemon.keeping import Keeping
from modelcache.daemon.node import Node, open_node
from modelcache.daemon.released_state import ReleasedState
from modelcache.daemon.tracker import Tracker
from modelcache.daemon.upkeep import Upkeep
from modelcache.errors import Conflict, ModelcacheError
from modelcache.fill.ahead import Ahead
from modelcache.fill.events import TICK_SECONDS, Events
from modelcache.fs.above import Above
from modelcache.fs.files import Files
from modelcache.fs.handles import Handles
from modelcache.fs.inside import Inside
from modelcache.fs.nodes import Nodes
from modelcache.fs.processes import Processes
from modelcache.fs.session import Session
from modelcache.fs.tree import Tree
from modelcache.fs.versions import Versions
from modelcache.fs.views import Views
from modelcache.keeper import abi, protocol
from modelcache.keeper.client import KeeperLink
from modelcache.keeper.notify import ALIVE, READY, notify
from modelcache.locks import try_lock
from modelcache.mirror.asking import open_asker
from modelcache.settings import Settings, format_size
from modelcache.snapshot.digests import CHUNK_SIZE
from modelcache.sources import ranges
from modelcache.tasks import Threads, every, open_background
from modelcache.threads import Pool

log = logging.getLogger(__name__)

_HEARTBEAT_SECONDS = 0.25
# Where the kernel cannot resend requests, a stopping worker finishes the ones that it has read.
_GRACE_SECONDS = 20
_LOCK_SECONDS = 1
_HEAD_START_SECONDS = 0.5
# The history of loads is on a disk that may hang, which must not keep the next worker waiting.
_LAST_WORDS_SECONDS = 0.5


class Worker:
    def __init__(self, node: Node, keeper: KeeperLink) -> None:
        self.node = node
        self.keeper = keeper
        self.started_at = time.time()
        settings, catalog, mount = node.settings, node.catalog, keeper.session
        run_dir, pins = Path(settings.run_dir), Pins(settings.state_path)
        if released := ReleasedState.find(settings.state_path, run_dir):
            released.import_into(pins, catalog.copies, node.cas)
            catalog.snapshots.local.append(released.read_manifest)
        self.events = Events(catalog, node.cas)
        node.driver.listeners.append(self.events)
        processes = Processes(keeper.describe)
        self.loads = Tracker(node, processes)
        self.keeping = Keeping(node, pins, self.events, self.loads.follow)
        ahead = Ahead(
            *(node.doorway, node.driver, node.batches, catalog.snapshots),
            *(node.statistics, node.tunables),
        )
        is_same_mount = released and released.session == mount.id
        nodes = Nodes(run_dir, mount.id, released if is_same_mount else None)
        handles = Handles(run_dir, mount.id)
        versions = Versions(processes, run_dir, mount.id)
        passthrough = settings.passthrough and not settings.no_passthrough
        self.files = files = Files(
            node.driver, node.checker, nodes, handles, keeper, passthrough, self.loads.load_of
        )
        files.on_open.append(self.loads.opened)
        files.on_open.append(lambda _, file: ahead.opens.submit(file))
        above = Above(
            *(catalog, Views(catalog, pins), nodes, files, versions),
            *(self._uncaching_of_symlinks(), node.budget.metadata_bytes // 8),
        )
        inside = Inside(nodes, files, versions)
        self._tree = Tree(node.doorway, catalog, node.cas, nodes, files, inside, above)
        self._session = Session(keeper.device, node.statistics, processes)
        self._upkeep = Upkeep(node, self.keeping, handles, versions, released, not is_same_mount)
        self._failure: ModelcacheError | None = None

    def _uncaching_of_symlinks(self) -> Callable[[int], None]:
        """A mount that release 0.1 made caches where a tag leads, until it is told not to."""
        if not self.keeper.session.caches_symlinks:
            return lambda node: None
        invalidate = functools.partial(abi.invalidate_node, self.keeper.device)
        return functools.partial(Pool("invalidate", 1).submit, invalidate)

    async def serve(self) -> None:
        resend = self.keeper.session.resend
        if resend:
            abi.resend(self.keeper.device)
        async with open_background() as nursery:
            await nursery.start(self._stop_on_signal)
            nursery.start_soon(self._heartbeat)
            nursery.start_soon(self._offer_control)
            nursery.start_soon(every, TICK_SECONDS, self.events.tick)
            nursery.start_soon(self._upkeep.run)
            await self._session.serve(self._tree.handlers, grace=0 if resend else _GRACE_SECONDS)
            self._upkeep.before_leaving()
            with trio.move_on_after(_LAST_WORDS_SECONDS):
                await Threads(1).run(self.loads.before_leaving)
        if self._failure:
            raise self._failure

    def _fail(self, error: ModelcacheError) -> None:
        self._failure = error
        self._session.stop()

    async def _stop_on_signal(self, task_status: trio.TaskStatus[None]) -> None:
        with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
            task_status.started()
            async for _ in signals:
                self._session.stop()

    async def _offer_control(self) -> None:
        # This import takes the GIL from the readers who waited for this worker, so they go first.
        with trio.move_on_after(_HEAD_START_SECONDS):
            await self._session.caught_up()
        control = await trio.to_thread.run_sync(importlib.import_module, f"{__package__}.control")
        try:
            await control.serve(self, on_listening=self._announce)
        except ModelcacheError as error:
            self._fail(error)

    def _announce(self) -> None:
        notify(READY)
        reason, budget = self.files.no_passthrough, self.node.budget
        passthrough = f", without passthrough: {reason}" if reason else ", with passthrough"
        log.info(
            "serving %s in %s, with up to %d fetchers and %d connections%s",
            *(self.keeper.session.mountpoint, format_size(budget.cap_bytes)),
            *(budget.fetchers, budget.connections, passthrough * self.node.settings.passthrough),
        )
        if self.node.cache_notice:
            log.warning("the cache: %s", self.node.cache_notice)

    async def _heartbeat(self) -> None:
        own_thread = Threads(1)
        while True:
            notify(ALIVE)
            try:
                await own_thread.run(self.keeper.attach)
            except Conflict as error:
                self._fail(error)
            if (used := host.anonymous_memory()) > self.node.budget.cap_bytes:
                self._fail(ModelcacheError(f"the worker outgrew its cap at {format_size(used)}"))
            await trio.sleep(_HEARTBEAT_SECONDS)


def run_worker(settings: Settings) -> None:
    """Serve until SIGTERM or unmount. The caller must then exit, which ends the threads."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    # A thread that computes, such as one that checks a manifest, must not hold up reads for long.
    sys.setswitchinterval(0.001)
    ranges.limit_memory(CHUNK_SIZE, slots=4)  # for `doctor`, which may hash an adopted object
    keeper, lock = KeeperLink(settings.run_dir), Path(settings.run_dir, protocol.WORKER_LOCK)
    try:
        _lock(lock, "--run-dir")
    except PermissionError:  # The keeper, which may start later, hands the directory over.
        keeper.wait_until_attached()
        _lock(lock, "--run-dir")
    with suppress(OSError):  # a disk that takes no writes has nothing to fight over
        _lock(settings.state_path / "serving.lock", "--cache-dir")
    keeper.wait_until_attached()

    async def serve() -> None:
        async with open_node(settings, keeper, open_asker(settings, settings.mirror)) as node:
            await Worker(node, keeper).serve()

    trio.run(serve)


def _lock(path: Path, flag: str) -> None:
    """Hold a lock until the process ends, so that whoever gets it next knows that we have."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    lock = os.open(path, os.O_RDONLY | os.O_CREAT, 0o600)
    deadline = time.monotonic() + _LOCK_SECONDS
    while not try_lock(lock):
        if time.monotonic() > deadline:
            raise Conflict(f"another worker uses {path.parent}; stop it, or give another {flag}")
        time.sleep(0.01)
