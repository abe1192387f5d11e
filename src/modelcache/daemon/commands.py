"""What the control API does. All that can wait on a disk or a source runs in a thread."""

import functools
import itertools
import os
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import trio

from modelcache.cache import listing
from modelcache.cache.events import TICK_SECONDS
from modelcache.cache.index import Snapshot
from modelcache.cache.node import Node, Unwanted
from modelcache.cache.pins import Pin
from modelcache.daemon import messages
from modelcache.daemon.fills import Fills
from modelcache.daemon.replies import Emit
from modelcache.daemon.status import describe_source
from modelcache.doctor.findings import failure
from modelcache.doctor.origin import examine
from modelcache.errors import ModelcacheError, Unavailable
from modelcache.fs.views import PRIVATE
from modelcache.snapshot.refs import parse_target

T = TypeVar("T")
Json = dict[str, Any]

_PAGE = 500
_EVENT_POLL_SECONDS = 0.1


class Commands:
    def __init__(self, node: Node, mountpoint: str, nursery: trio.Nursery) -> None:
        self._node = node
        self._mountpoint = mountpoint
        self._fills = Fills(node, nursery)
        self._disk_threads = trio.CapacityLimiter(4)
        self._source_threads = trio.CapacityLimiter(32)
        self._own_threads = trio.CapacityLimiter(8)
        self._listings = trio.CapacityLimiter(2)

    async def _on_disk(self, work: Callable[..., T], *arguments: object) -> T:
        return await trio.to_thread.run_sync(work, *arguments, limiter=self._disk_threads)

    async def _on_sources(self, work: Callable[..., T], *arguments: object) -> T:
        return await trio.to_thread.run_sync(
            work, *arguments, limiter=self._source_threads, abandon_on_cancel=True
        )

    async def _find(self, ref: str, or_exposed: bool = False) -> tuple[Snapshot, str]:
        target = parse_target(ref)
        exposed = await self._on_disk(self._node.if_exposed, str(target)) if or_exposed else None
        return exposed or await self._on_sources(self._node.resolve, target), str(target)

    async def _describe(self, snapshot: Snapshot, name: str) -> Json:
        usage = await self._on_disk(self._node.usage, snapshot.id)
        path = os.path.join(self._mountpoint, "snapshots", snapshot.id)
        return {"ref": name, "snapshot": snapshot.id, "path": path, **usage._asdict()}

    async def resolve(self, request: messages.Target, _: Emit) -> Json:
        return await self._describe(*await self._find(request.ref))

    async def prefetch(self, request: messages.Target, emit: Emit) -> Json:
        snapshot, name = await self._find(request.ref)
        hold = await self._on_disk(self._node.hold, snapshot, name)
        try:
            return await self._fill(snapshot, hold, emit)
        finally:
            with trio.CancelScope(shield=True):
                await self._on_disk(self._node.pins.remove, hold.target, hold.owner)

    async def pin(self, request: messages.NewPin, emit: Emit) -> Json:
        snapshot, name = await self._find(request.ref, or_exposed=True)
        expires = request.expires_in and time.time() + request.expires_in
        pin = Pin(name, request.owner, snapshot.id, expires)
        await self._on_disk(self._node.pin, pin)
        if request.wait:
            try:
                result = await self._fill(snapshot, pin, emit)
            except Unwanted:
                raise
            except ModelcacheError as error:
                raise type(error)(f"{error} (the pin stays, and fills when it can)") from None
        elif not (result := await self._describe(snapshot, name))["complete"]:
            self._fills.start(snapshot, name, local=False)
        return result | {"owner": pin.owner, "expires": expires}

    async def _fill(self, snapshot: Snapshot, pin: Pin, emit: Emit) -> Json:
        node, fill = self._node, None
        while not (fill and fill.ended.is_set()):
            began = trio.current_time()
            usage = await self._on_disk(node.usage, snapshot.id)
            cost = trio.current_time() - began
            fill = fill or self._fills.start(snapshot, pin.target, usage.complete)
            await emit([{"progress": usage[:2]}])
            # Summing a huge snapshot holds the database, so it gets a tenth of the time at most.
            with trio.move_on_after(max(TICK_SECONDS, 9 * cost)):
                await fill.ended.wait()
            if isinstance(fill.error, Unwanted):
                # We may have joined a fill just as its last waiter left.
                owners = await self._on_disk(node.pins.on, snapshot.id)
                fill = None if owners else fill
        if fill.error:
            raise fill.error.bare()
        return await self._describe(snapshot, pin.target)

    async def unpin(self, request: messages.Unpin, _: Emit) -> Json:
        target = parse_target(request.ref)
        removed, owners = await self._on_disk(self._node.unpin, target, request.owner)
        return {"ref": str(target), "removed": removed, "other_owners": owners}

    async def evict(self, request: messages.Target, _: Emit) -> Json:
        target = parse_target(request.ref)
        snapshot = await self._on_sources(self._node.resolve_cached, target)
        freed = await self._on_disk(self._node.evict, snapshot, str(target))
        return await self._describe(snapshot, str(target)) | {"freed_bytes": freed}

    async def expose(self, request: messages.Expose, _: Emit) -> Json:
        await self._on_disk(self._node.expose, request.name, request.snapshot)
        return {"path": os.path.join(self._mountpoint, PRIVATE, request.name)}

    async def withdraw(self, request: messages.Withdraw, _: Emit) -> Json:
        freed = await self._on_disk(self._node.withdraw, request.name, request.drop)
        return {"freed_bytes": freed}

    async def add_source(self, request: messages.NewSource, _: Emit) -> Json:
        add = functools.partial(self._node.registry.add, request.location, request.kind)
        return describe_source(await self._on_own_threads(add))

    async def remove_source(self, request: messages.RemoveSource, _: Emit) -> Json:
        remove = functools.partial(self._node.registry.remove, request.id, request.timeout)
        await self._on_own_threads(remove)
        return {"id": request.id, "state": "removed"}

    async def _on_own_threads(self, change: Callable[[], T]) -> T:
        # Diagnosing or replacing a stalled source must not queue behind those who wait for it.
        return await trio.to_thread.run_sync(
            change, limiter=self._own_threads, abandon_on_cancel=True
        )

    async def examine(self, request: messages.Examine, _: Emit) -> Json:
        target = None if request.ref is None else parse_target(request.ref)
        try:
            store = self._node.registry.ref_origin().store
        except Unavailable:
            fix = "run `modelcache source add LOCATION --kind origin`"
            return {"findings": [failure("origin", "no_origin", "there is no origin", fix)]}
        return {"findings": await self._on_own_threads(lambda: examine(store, target))}

    async def refs(self, _: messages.Message, emit: Emit) -> None:
        async with self._listings:
            await self._send_pages(listing.refs(self._node), emit)

    async def files(self, request: messages.Target, emit: Emit) -> None:
        snapshot, _ = await self._find(request.ref)
        await self._send_pages(listing.files(self._node, snapshot), emit)

    async def _send_pages(self, rows: Iterator[object], emit: Emit) -> None:
        while page := await self._on_sources(lambda: list(itertools.islice(rows, _PAGE))):
            await emit(page)

    async def events(self, _: messages.Message, emit: Emit) -> None:
        with self._node.events.listening() as queue:
            await emit([])
            while True:
                if queue:
                    await emit([queue.popleft() for _ in range(len(queue))])
                await trio.sleep(_EVENT_POLL_SECONDS)
