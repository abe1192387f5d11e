"""Takes the kernel's requests off the connection, and sees that each one gets its answer.

One thread receives them all. It answers at once what needs no waiting, and hands the rest on, so
the handlers that it calls must never block. Any thread may then give the answer.
"""

import errno
import logging
import os
import select
import threading
from collections.abc import Callable, Mapping, Sequence

import trio
from cachetools import TTLCache

from modelcache.errors import ModelcacheError
from modelcache.fill.statistics import Statistics
from modelcache.fs.processes import Processes
from modelcache.keeper import abi
from modelcache.tasks import open_background

log = logging.getLogger(__name__)

# One fault can fail hundreds of requests at once, which is one line in the log.
_REPEAT_SECONDS = 1
_POLL_SECONDS = 0.005


class Refused(Exception):
    """A request gets this errno, which is no fault of ours."""

    def __init__(self, code: int) -> None:
        self.code = code


class Request:
    __slots__ = ("_session", "body", "node", "opcode", "thread", "unique")

    def __init__(self, session: Session, message: bytes) -> None:
        self._session = session
        _, self.opcode, self.unique, self.node, _, _, self.thread = abi.REQUEST.unpack_from(message)
        self.body = message[abi.REQUEST.size :]

    def reply(self, parts: Sequence[bytes | memoryview] = (), error: int = 0) -> bool:
        """False if the request was already answered or given up."""
        try:
            return abi.reply(self._session.device, self.unique, parts, error)
        finally:
            self.was_answered()

    def was_answered(self) -> None:
        self._session.unanswered.pop(self.unique, None)

    def fail(self, error: Exception, what: str = "") -> None:
        """Any fault is EIO, never ENOENT, and every one is counted and logged."""
        if isinstance(error, Refused):
            self.reply(error=error.code)
        else:
            self._session.note_fault(what or f"request {self.opcode}", error)
            self.reply(error=errno.EIO)


Handler = Callable[[Request], None]


class Session:
    def __init__(self, device: int, statistics: Statistics, processes: Processes) -> None:
        self.device = device
        self.unanswered: dict[int, Request] = {}
        self._statistics = statistics
        self._processes = processes
        self._interrupted: set[int] = set()
        self._just_logged: TTLCache[str, bool] = TTLCache(256, _REPEAT_SECONDS)
        self._logging = threading.Lock()
        self._stopping = False
        self._queued_at_start: set[int] | None = None
        self._bell = os.eventfd(0, os.EFD_CLOEXEC)

    async def serve(self, handlers: Mapping[int, Handler], grace: float) -> None:
        """Serve until unmounted, or until `stop` and then up to `grace` seconds of finishing."""
        async with open_background() as nursery:
            nursery.start_soon(self._release_killed_readers)
            await trio.to_thread.run_sync(
                self._receive, handlers, thread_name="receive", abandon_on_cancel=True
            )
            with trio.move_on_after(grace):
                while self.unanswered and abi.is_connected(self.device):
                    await trio.sleep(_POLL_SECONDS)

    async def caught_up(self) -> None:
        """Return once the requests that were waiting for this worker have been answered."""
        while self._queued_at_start is None or self._queued_at_start & set(self.unanswered):
            await trio.sleep(_POLL_SECONDS)

    def stop(self) -> None:
        """Take no more requests. They wait in the kernel for the next worker."""
        self._stopping = True
        os.eventfd_write(self._bell, 1)

    def note_fault(self, what: str, error: Exception) -> None:
        with self._logging:
            self._statistics.read_errors += 1
            is_news = (line := f"{what} failed with EIO: {error}") not in self._just_logged
            if is_news:
                self._just_logged[line] = True
        if is_news:
            log.error("%s", line, exc_info=None if isinstance(error, ModelcacheError) else error)

    def _receive(self, handlers: Mapping[int, Handler]) -> None:
        readable = select.poll()
        readable.register(self.device, select.POLLIN)
        readable.register(self._bell, select.POLLIN)
        while not self._stopping:
            try:
                request = Request(self, os.read(self.device, abi.REQUEST_BUFFER))
            except BlockingIOError, FileNotFoundError:
                if self._queued_at_start is None:
                    self._queued_at_start = set(self.unanswered)
                readable.poll()
                continue
            except OSError as error:
                if error.errno in (errno.ENODEV, errno.ECONNABORTED):
                    return
                raise
            if request.opcode not in abi.UNANSWERED:
                self.unanswered[request.unique] = request
            try:
                if handler := handlers.get(request.opcode):
                    handler(request)
                elif request.opcode == abi.INTERRUPT:
                    self._interrupted.add(abi.U64.unpack_from(request.body)[0])
                else:
                    # For OPENDIR this also tells the kernel to cache listings and never ask again.
                    request.reply(error=errno.ENOSYS)
            except Exception as error:
                request.fail(error)

    async def _release_killed_readers(self) -> None:
        """A killed process cannot exit before its request is answered.

        The kernel reports any signal as an interrupt, and failing a page fault for a harmless one
        would be SIGBUS. So a request is given up only once its process is seen to be dying.
        """
        while True:
            await trio.sleep(0.2)
            for unique in list(self._interrupted):
                if (request := self.unanswered.get(unique)) is None:
                    self._interrupted.remove(unique)
                elif self._processes.is_being_killed(request.thread):
                    request.reply(error=errno.EINTR)
