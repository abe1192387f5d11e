"""The worker's HTTP: all of it for its owner, questions for other users, and probes on TCP."""

import math
import os
import socket
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import trio
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from modelcache.daemon import guests, http, messages, metrics, status
from modelcache.daemon.commands import Commands
from modelcache.daemon.probe import Probe
from modelcache.daemon.replies import Emit, Lines
from modelcache.daemon.sockets import SYSTEM_RUN_DIR
from modelcache.errors import Denied, Invalid, Unavailable
from modelcache.host import mount_at
from modelcache.keeper.protocol import listen_privately
from modelcache.tasks import Threads
lazy from modelcache.daemon.worker import Worker

_MAX_BODY_BYTES = 64 << 10
# How long after the start readiness waits for the origin's first answer.
_FIRST_CHECK_SECONDS = 8


class _Monitor:
    """Health, status and metrics. They share no thread with anything that a source can stall."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._threads = trio.CapacityLimiter(2)
        self._probe = Probe(worker.keeper.session.mountpoint)
        self._probe_thread = trio.CapacityLimiter(1)
        self._probing = trio.Lock()
        self._loads_thread = Threads(1)
        self._probed: tuple[float, str | None] = (-math.inf, None)

    async def _unreadable(self) -> str | None:
        """One read at a time, whose result is shared by all who asked meanwhile."""
        asked_at = trio.current_time()
        async with self._probing:
            if self._probed[0] < asked_at:
                found = await trio.to_thread.run_sync(self._probe.read, limiter=self._probe_thread)
                self._probed = trio.current_time(), found
            return self._probed[1]

    async def _rejection(self) -> str | None:
        """A node with the wrong keys or bucket is not ready. One whose origin is away still is."""
        with suppress(Unavailable):
            origin = self._worker.node.registry.ref_origin()
            while (
                not origin.checked.is_set()
                and time.time() - self._worker.started_at < _FIRST_CHECK_SECONDS
            ):
                await trio.sleep(0.05)
            return origin.rejection
        return None

    async def _look(self, at: Callable[[Worker], Any]) -> Any:
        return await trio.to_thread.run_sync(at, self._worker, limiter=self._threads)

    async def healthz(self, _: Request) -> Response:
        return PlainTextResponse("ok\n")

    async def readyz(self, _: Request) -> Response:
        problem = await self._unreadable() or await self._rejection()
        return PlainTextResponse(f"{problem or 'ok'}\n", 503 if problem else 200)

    async def metrics(self, _: Request) -> Response:
        text = await self._look(lambda worker: metrics.render(status.measure(worker)))
        return Response(text, media_type=metrics.CONTENT_TYPE)

    async def status(self, _: messages.Message, __: Emit) -> dict[str, Any]:
        unreadable = await self._unreadable()
        found = await self._look(status.measure_with_pins)
        if unreadable:
            found["problems"].insert(0, f"the mount cannot be read: {unreadable}")
        return {"healthy": not unreadable, **found}

    async def loads(self, _: messages.Message, emit: Emit) -> None:
        await emit(await self._loads_thread.run(self._worker.loads.recent))

    async def status_for_guests(self, request: messages.Message, emit: Emit) -> object:
        """Without what would give away a private volume."""
        found = await self.status(request, emit)
        public = set(await self._look(lambda worker: worker.node.cas.ledger.snapshots(True)))
        pins = [p for p in found["pins"] if p["ref"] != p["snapshot"] or p["snapshot"] in public]
        return found | {"pins": pins, "private_store": None}


class _Call(NamedTuple):
    method: str
    path: str
    reply: Callable[[bytes], Lines]

    def route(self) -> Route:
        async def answer(request: Request) -> Response:
            body = b""
            try:
                async for part in request.stream():
                    body = (body + part)[: _MAX_BODY_BYTES + 1]
            except ClientDisconnect:
                return Response(status_code=400)
            return self.reply(body)

        return Route(self.path, answer, methods=[self.method])


def _call[M: messages.Message](
    method: str, name: str, kind: type[M], work: Callable[[M, Emit], Awaitable[object]]
) -> _Call:
    def reply(body: bytes) -> Lines:
        return Lines(lambda emit: work(_decode(body, kind), emit))

    return _Call(method, f"/v1/{name}", reply)


def _decode[M: messages.Message](body: bytes, kind: type[M]) -> M:
    if len(body) > _MAX_BODY_BYTES:
        raise Invalid(f"bad request: it is over {_MAX_BODY_BYTES} bytes")
    try:
        return msgspec.json.decode(body or b"{}", type=kind)
    except (ValueError, RecursionError) as error:
        raise Invalid(f"bad request: {str(error).replace('`$.', '`')}") from None


def _listen(worker: Worker) -> tuple[socket.socket, socket.socket | None]:
    address, run_dir = worker.node.settings.metrics_address, worker.node.settings.run_dir
    tcp = http.listen_tcp(address) if address else None
    note = Path(run_dir, messages.MOUNTPOINT_NOTE)
    with suppress(OSError):
        note.write_bytes(os.fsencode(worker.keeper.session.mountpoint))
        note.chmod(0o644)
    return listen_privately(run_dir, messages.CONTROL_SOCKET, socket.SOCK_STREAM), tcp


def _listen_for_guests(worker: Worker) -> socket.socket:
    """Other users may open this socket only if they may read the mount itself."""
    run_dir = Path(worker.node.settings.run_dir)
    # It gets its name last. A guest who met it absent or closed would be told to use sudo.
    staged = run_dir / f"{messages.GUEST_SOCKET}.new"
    listener = listen_privately(str(run_dir), staged.name, socket.SOCK_STREAM)
    mount = mount_at(worker.keeper.session.mountpoint)
    if mount and "allow_other" in mount.options.split(","):
        with suppress(OSError):
            staged.chmod(0o666)
            if run_dir == Path(SYSTEM_RUN_DIR):  # whatever the umask of whoever made it
                run_dir.chmod(run_dir.stat().st_mode | 0o011)
    staged.replace(run_dir / messages.GUEST_SOCKET)
    return listener


def _for_everyone(commands: Commands) -> list[_Call]:
    """These tell no more than the mount does, and change no more than reading it does."""
    return [
        _call("GET", "refs", messages.Message, commands.refs),
        _call("GET", "misses", messages.Message, commands.misses),
        _call("POST", "names", messages.Target, commands.names),
        _call("POST", "tags", messages.Target, commands.tags),
        _call("POST", "files", messages.Target, commands.files),
        _call("POST", "examine", messages.Examine, commands.examine),
        _call("POST", "resolve", messages.Target, commands.resolve),
    ]


def _for_the_owner(commands: Commands) -> list[_Call]:
    return [
        _call("GET", "events", messages.Message, commands.events),
        _call("POST", "prefetch", messages.Target, commands.prefetch),
        _call("POST", "pin", messages.NewPin, commands.pin),
        _call("POST", "unpin", messages.Unpin, commands.unpin),
        _call("POST", "evict", messages.Target, commands.evict),
        _call("POST", "expose", messages.Expose, commands.expose),
        _call("POST", "withdraw", messages.Withdraw, commands.withdraw),
        _call("POST", "sources/add", messages.NewSource, commands.add_source),
        _call("POST", "sources/remove", messages.RemoveSource, commands.remove_source),
    ]


def _only(calls: list[_Call]) -> guests.Answer:
    replies = {(call.method, call.path): call.reply for call in calls}

    async def refuse(_: Emit) -> None:
        raise Denied(
            "the mount belongs to another user, so you may only run path, ls, status, misses and "
            "doctor; run this as that user, or with sudo"
        )

    return lambda method, path, body: replies.get((method, path), lambda _: Lines(refuse))(body)


async def serve(worker: Worker, on_listening: Callable[[], None]) -> None:
    monitor = _Monitor(worker)
    probes = [
        Route("/healthz", monitor.healthz),
        Route("/readyz", monitor.readyz),
        Route("/metrics", monitor.metrics),
    ]
    parts = worker.node, worker.keeping, worker.events, worker.keeper.session.mountpoint
    commands = Commands(*parts)
    calls = [*_for_everyone(commands), *_for_the_owner(commands)]
    calls.append(_call("GET", "status", messages.Message, monitor.status))
    calls.append(_call("GET", "loads", messages.Message, monitor.loads))
    # Guests have threads and turns of their own, so that the owner never queues behind them.
    guest_calls = _for_everyone(Commands(*parts, threads=2))
    guest_calls.append(_call("GET", "status", messages.Message, _Monitor(worker).status_for_guests))
    # Outside the nursery, which would wrap an address in use in an exception group.
    for_guests = await trio.to_thread.run_sync(_listen_for_guests, worker)
    unix, tcp = await trio.to_thread.run_sync(_listen, worker)
    async with trio.open_nursery() as nursery:
        routes = probes + [call.route() for call in calls]
        nursery.start_soon(http.serve, Starlette(routes=routes), unix)
        nursery.start_soon(guests.serve, _only(guest_calls), for_guests)
        if tcp:
            nursery.start_soon(http.serve, Starlette(routes=probes), tcp)
        on_listening()
