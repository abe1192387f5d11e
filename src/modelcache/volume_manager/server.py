"""The HTTP service that executors call."""

import errno
import hmac
import logging
import os
import signal
import threading
import traceback
from collections.abc import Awaitable, Callable
from ipaddress import ip_address

import trio
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from modelcache import errors
from modelcache.daemon.http import listen_tcp, serve
from modelcache.publish.job import Cancelled
from modelcache.settings import format_size
from modelcache.threads import repeat
from modelcache.volume_manager import protocol
from modelcache.volume_manager.attempt import Attempt
from modelcache.volume_manager.manager import Manager, MountDown
from modelcache.volume_manager.policy import Forbidden, Policy, TooLarge

log = logging.getLogger(__name__)

_PREPARED_AT_ONCE = 64
_EXPIRY_CHECK_SECONDS = 30
_STATUSES: dict[type[Exception], int] = {
    Forbidden: 403,
    TooLarge: 413,
    errors.Invalid: 400,
    errors.NotFound: 404,
    errors.Conflict: 409,
    Cancelled: 409,
    errors.NoRoom: 507,
    MountDown: 503,
    errors.Unavailable: 502,
    errors.Corrupt: 502,
}


class _Service:
    def __init__(self, manager: Manager) -> None:
        self._manager = manager
        # Apart from the default threads, so that stalled downloads hold up no other call.
        self._preparing = trio.CapacityLimiter(_PREPARED_AT_ONCE)

    async def health(self, _: Request) -> object:
        await trio.to_thread.run_sync(self._manager.check_health, abandon_on_cancel=True)
        return {"status": "healthy"}

    async def prepare_volume(self, request: Request) -> object:
        asked = protocol.decode(await self._body(request), protocol.PrepareVolume)
        volumes, attempt = asked.volumes(), Attempt(asked.job_uuid, self._manager.policy)
        outcome: str | Exception = ClientDisconnect()

        async def prepare() -> None:
            nonlocal outcome
            try:
                outcome = await trio.to_thread.run_sync(
                    lambda: self._manager.prepare(volumes, attempt),
                    limiter=self._preparing,
                    abandon_on_cancel=True,
                )
            except Exception as error:  # raised below, where no exception group wraps it
                outcome = error
            nursery.cancel_scope.cancel()

        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(prepare)
                while (await request.receive())["type"] != "http.disconnect":
                    pass
                nursery.cancel_scope.cancel()
        finally:
            attempt.cancel()
        if isinstance(outcome, Exception):
            raise outcome
        log.info("job %s is prepared", asked.job_uuid)
        return {"mounts": protocol.mounts_for(outcome)}

    async def job_finished(self, request: Request) -> object:
        asked = protocol.decode(await self._body(request), protocol.JobFinished)
        await trio.to_thread.run_sync(self._manager.finish, asked.job_uuid, abandon_on_cancel=True)
        return {"status": "finished"}

    async def _body(self, request: Request) -> bytearray:
        limit, body = self._manager.policy.max_body_size, bytearray()
        refusal = TooLarge(f"the request is over {format_size(limit)} (--max-body-size)")
        if int(request.headers.get("content-length", 0)) > limit:
            raise refusal
        async for part in request.stream():
            body += part
            if len(body) > limit:
                raise refusal
        return body


def application(manager: Manager, token: str | None) -> Starlette:
    def route(method: str, work: Callable[[Request], Awaitable[object]]) -> Route:
        async def answer(request: Request) -> Response:
            if token and method == "POST" and not _bears(request, token):
                message = "send the manager's token as `Authorization: Bearer ...`"
                raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
            try:
                return JSONResponse(await work(request))
            except ClientDisconnect:
                return Response(status_code=400)
            except Exception as error:
                status, message = _explain(error)
                log.warning("%s answered %d: %s", work.__name__, status, message)
                raise HTTPException(status, message) from None

        return Route(f"/{work.__name__}", answer, methods=[method])

    async def refuse(_: Request, error: Exception) -> Response:
        assert isinstance(error, HTTPException)
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)

    service = _Service(manager)
    routes = [route("POST", service.prepare_volume), route("POST", service.job_finished)]
    return Starlette(
        routes=[*routes, route("GET", service.health)], exception_handlers={HTTPException: refuse}
    )


def _bears(request: Request, token: str) -> bool:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    return scheme.lower() == "bearer" and hmac.compare_digest(given.encode(), token.encode())


def _explain(error: Exception) -> tuple[int, str]:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return 507, "the private store's disk is full"
    for kind, status in _STATUSES.items():
        if isinstance(error, kind):
            return status, str(error)
    # Where it happened, but not its text, which may quote a URL or a token.
    frames = "".join(traceback.format_tb(error.__traceback__))
    log.error("Traceback of an unexpected %s:\n%s", type(error).__name__, frames)
    return 500, f"unexpected {type(error).__name__}; see the manager's log"


def run(run_dir: str, address: str, token: str | None, policy: Policy) -> None:
    """Serve until SIGTERM or SIGINT. Jobs keep their volumes while the service is away."""
    if token is not None and not (token and token.isascii() and token.isprintable()):
        raise errors.Invalid("the bearer token must be one line of ASCII text, and not empty")
    with listen_tcp(address) as listener:
        host, port = listener.getsockname()[:2]
        if not token and not ip_address(host).is_loopback:
            raise errors.Invalid(
                f"{address} is not loopback, so it needs a token; give --token-file"
            )
        os.umask(0o022)  # the worker may be another user; the store's root keeps the rest out
        manager = Manager(run_dir, policy)
        period = min(_EXPIRY_CHECK_SECONDS, policy.job_expiry)
        repeat("expiry", period, manager.expire, threading.Event())

        async def main() -> None:
            with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(serve, application(manager, token), listener)
                    log.info("volume manager listening on %s, port %d", host, port)
                    await anext(signals)
                    nursery.cancel_scope.cancel()

        trio.run(main)
