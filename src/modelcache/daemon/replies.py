"""Answers as JSON lines, on a connection that stays open for as long as the work takes."""

import logging
from collections.abc import Awaitable, Callable, Iterable

import msgspec
import trio
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from modelcache import errors
from modelcache.daemon.messages import encode_error

log = logging.getLogger(__name__)

_HEARTBEAT_SECONDS = 5
_STATUSES = {errors.Invalid: 400, errors.NotFound: 404, errors.Conflict: 409, errors.NoRoom: 507}
_encode_lines = msgspec.json.Encoder().encode_lines

Emit = Callable[[Iterable[object]], Awaitable[None]]


class Lines(Response):
    """Runs `work` until it ends or the client leaves. What it returns is the last line.

    An error is a line too. It also sets the status, if nothing has been sent yet.
    """

    def __init__(self, work: Callable[[Emit], Awaitable[object]]) -> None:
        self._work = work
        self._started = False
        self._sending = trio.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send

        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            nursery.cancel_scope.cancel()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(watch)
            nursery.start_soon(self._beat)
            status, result = await self._outcome()
            await self._write(b"" if result is None else _encode_lines([result]), status, False)
            nursery.cancel_scope.cancel()

    async def _outcome(self) -> tuple[int, object]:
        try:
            return 200, await self._work(lambda items: self._write(_encode_lines(items)))
        except errors.ModelcacheError as error:
            return _STATUSES.get(type(error), 503), encode_error(error)
        except OSError as error:
            return 503, encode_error(errors.Unavailable(str(error)))
        except Exception as bug:
            log.exception("a control request failed")
            return 500, encode_error(errors.ModelcacheError(f"the worker failed: {bug!r}"))

    async def _beat(self) -> None:
        while True:
            await trio.sleep(_HEARTBEAT_SECONDS)
            await self._write(b"\n")

    async def _write(self, data: bytes, status: int = 200, more: bool = True) -> None:
        async with self._sending:
            if not self._started:
                self._started = True
                headers = [(b"content-type", b"application/x-ndjson")]
                await self._send(
                    {"type": "http.response.start", "status": status, "headers": headers}
                )
            await self._send({"type": "http.response.body", "body": data, "more_body": more})
