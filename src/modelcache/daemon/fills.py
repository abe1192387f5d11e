"""Fills that were asked for: one a snapshot, however many wait, and no thread for a waiter."""

import logging

import trio

from modelcache.cache.index import Snapshot
from modelcache.cache.node import Node, Unwanted
from modelcache.errors import ModelcacheError

log = logging.getLogger(__name__)

# Each holds a thread and the state of a few hundred blobs. More wait for their turn.
_AT_ONCE = 16
_CONFIRMING_AT_ONCE = 4


class Fill:
    def __init__(self) -> None:
        self.ended = trio.Event()
        self.error: ModelcacheError | None = None


class Fills:
    def __init__(self, node: Node, nursery: trio.Nursery) -> None:
        self._node = node
        self._nursery = nursery
        self._running: dict[str, Fill] = {}
        self._fetching = trio.CapacityLimiter(_AT_ONCE)
        # Apart, so that a model that is already local never queues behind stalled ones.
        self._confirming = trio.CapacityLimiter(_CONFIRMING_AT_ONCE)

    def start(self, snapshot: Snapshot, name: str, local: bool) -> Fill:
        """Start a fill, or join it. It goes on for as long as the snapshot has a pin."""
        if snapshot.id not in self._running:
            self._running[snapshot.id] = Fill()
            threads = self._confirming if local else self._fetching
            self._nursery.start_soon(self._run, snapshot, name, threads)
        return self._running[snapshot.id]

    async def _run(self, snapshot: Snapshot, name: str, threads: trio.CapacityLimiter) -> None:
        fill = self._running[snapshot.id]
        try:
            await trio.to_thread.run_sync(
                self._node.fill, snapshot, name, limiter=threads, abandon_on_cancel=True
            )
        except ModelcacheError as error:
            fill.error = error
            if not isinstance(error, Unwanted):
                log.warning("cannot fill %s: %s", name, error)
        except Exception as bug:
            log.exception("filling %s failed", name)
            fill.error = ModelcacheError(f"filling {name} failed: {bug!r}")
        finally:
            del self._running[snapshot.id]
            fill.ended.set()
