"""The worker: borrows the kernel connection and serves it. It may be killed at any moment."""

import importlib
import logging
import os
import resource
import signal
import time
from contextlib import suppress
from pathlib import Path

import trio

from modelcache import host
from modelcache.cache.node import Node
from modelcache.errors import Conflict, ModelcacheError
from modelcache.fs.files import Files
from modelcache.fs.nodes import Nodes
from modelcache.fs.operations import Operations
from modelcache.fs.relay import Relay
from modelcache.fs.tree import Tree
from modelcache.keeper import abi, protocol
from modelcache.keeper.client import KeeperLink
from modelcache.keeper.notify import ALIVE, READY, notify
from modelcache.locks import try_lock
from modelcache.settings import Settings, format_size

log = logging.getLogger(__name__)

_HEARTBEAT_SECONDS = 0.25
# Where the kernel cannot resend requests, a stopping worker finishes the ones that it has read.
_GRACE_SECONDS = 20
_LOCK_SECONDS = 1


class Worker:
    def __init__(self, settings: Settings, keeper: KeeperLink) -> None:
        self.keeper = keeper
        self.started_at = time.time()
        self.node = node = Node(settings, keeper.session.id, keeper.session.readahead)
        share = node.budget.metadata_bytes // 8
        nodes = Nodes(node.state, keeper.session.id, share)
        if nodes.fresh:
            node.index.prune()
        self.files = Files(node, nodes, keeper)
        self._relay = Relay(keeper.device)
        self._operations = Operations(Tree(node, nodes, share), node, self._relay.pass_replies)
        self._failure: ModelcacheError | None = None

    async def serve(self) -> None:
        session = self.keeper.session
        if session.resend:
            abi.resend(self.keeper.device)
        async with trio.open_nursery() as nursery:
            await nursery.start(self._stop_on_signal)
            nursery.start_soon(self._heartbeat)
            nursery.start_soon(self._offer_control)
            grace = 0 if session.resend else _GRACE_SECONDS
            await self._relay.serve(self._operations, self.files, grace)
            nursery.cancel_scope.cancel()
        if self._failure:
            raise self._failure

    def _fail(self, error: ModelcacheError) -> None:
        self._failure = error
        self._relay.stop()

    async def _stop_on_signal(self, task_status: trio.TaskStatus[None]) -> None:
        with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
            task_status.started()
            async for _ in signals:
                self._relay.stop()

    async def _offer_control(self) -> None:
        # Imported late, so that readers who waited for this worker are served first.
        control = await trio.to_thread.run_sync(importlib.import_module, f"{__package__}.control")
        await trio.to_thread.run_sync(self.node.start_upkeep)
        try:
            await control.serve(self, on_listening=self._announce)
        except ModelcacheError as error:
            self._fail(error)

    def _announce(self) -> None:
        reason = self.files.no_passthrough
        log.info(
            "serving %s in %s, %s",
            self.keeper.session.mountpoint,
            format_size(self.node.budget.cap_bytes),
            f"without passthrough: {reason}" if reason else "with passthrough",
        )
        notify(READY)

    async def _heartbeat(self) -> None:
        own_thread = trio.CapacityLimiter(1)
        while True:
            notify(ALIVE)
            try:
                await trio.to_thread.run_sync(self.keeper.attach, limiter=own_thread)
            except Conflict as error:
                self._fail(error)
            if (used := host.anonymous_memory()) > self.node.budget.cap_bytes:
                self._fail(ModelcacheError(f"the worker outgrew its cap at {format_size(used)}"))
            await trio.sleep(_HEARTBEAT_SECONDS)


def run_worker(settings: Settings) -> None:
    """Serve until SIGTERM or unmount. The caller must then exit, which ends the threads."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    _lock(Path(settings.run_dir, protocol.WORKER_LOCK), "--run-dir")
    with suppress(OSError):  # a disk that takes no writes has nothing to fight over
        _lock(settings.state_path / "serving.lock", "--cache-dir")
    keeper = KeeperLink(settings.run_dir)
    if not keeper.attach():
        log.info("waiting for a keeper in %s", settings.run_dir)
        while not keeper.attach():
            time.sleep(0.02)
    trio.run(Worker(settings, keeper).serve)


def _lock(path: Path, flag: str) -> None:
    """Hold a lock until the process ends, so that whoever gets it next knows that we have."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    lock = os.open(path, os.O_RDONLY | os.O_CREAT, 0o600)
    deadline = time.monotonic() + _LOCK_SECONDS
    while not try_lock(lock):
        if time.monotonic() > deadline:
            raise Conflict(f"another worker uses {path.parent}; stop it, or give another {flag}")
        time.sleep(0.01)
