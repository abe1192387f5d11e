"""Ranged GETs on libcurl, which decrypts TLS at about half the CPU cost of Python's `ssl`.

`Connections` drives any number of them from its owner's epoll loop, and `Get` cuts the body of
one into chunks.
"""

import functools
import select
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import pycurl

from modelcache.content_range import start_and_size
from modelcache.disk.buffers import Buffer
from modelcache.errors import Corrupt, ModelcacheError, Unavailable
from modelcache.locations import Address
from modelcache.snapshot.digests import CHUNK_SIZE
from modelcache.transfer.messages import Refusal
from modelcache.transfer.windows import Windows, round_trip

_CONNECT_SECONDS, _STALL_SECONDS = 5, 15
_TRICKLE_BYTES_PER_SECOND = 4096
_ERROR_BODY_LIMIT = 4096
_GATHER_SECONDS, _GATHER_FROM = 0.002, 8
_NO_BUFFER = memoryview(b"")


class Get:
    """One request. A buffer is borrowed only once its first byte has come."""

    def __init__(
        self,
        address: Address,
        extent: range,
        on_chunk: Callable[[Buffer], None],
        on_end: Callable[[ModelcacheError | Refusal | None], None],
        new_buffer: Callable[[int], Buffer] = Buffer,
    ) -> None:
        self.address = address
        self.extent = extent
        self.round_trip = 0.0
        self.object_size: int | None = None
        """Known once a good answer has begun."""
        self.may_finish_a_chunk: Callable[[], bool] = lambda: True
        """While this is false the request pauses at a chunk's end, until `Connections.resume`."""
        self.is_paused = False
        self._on_chunk = on_chunk
        self._on_end = on_end
        self._new_buffer = new_buffer
        self._status = 0
        self._header_lines: list[bytes] = []
        self._error_body = b""
        self._failure: ModelcacheError | None = None
        self._before_extent = extent.start
        self._remaining = len(extent)
        self._buffer: Buffer | None = None
        self._room = _NO_BUFFER
        self._position = self._length = 0

    def on_header(self, on_answer: Callable[[], None], line: bytes) -> None:
        if line.startswith(b"HTTP/"):
            on_answer()
            self._status, self._header_lines = int(line.split()[1]), []
        elif line.strip():
            self._header_lines.append(line)
        elif self._status in (200, 206):
            start, self.object_size = start_and_size(self._status, self.headers())
            if self._status == 206 and start not in (None, self.extent.start):
                self._failure = Unavailable("the answer has another range; check any proxy")

    def on_body(self, piece: memoryview) -> int | None:
        # This runs 65,000 times a GB, so the usual piece costs one frame.
        end = self._position + len(piece)
        if end < self._length:
            self._room[self._position : end] = piece
            self._position = end
            return None
        if self._status not in (200, 206):
            self._error_body += piece
            return 0 if len(self._error_body) > _ERROR_BODY_LIMIT else None
        if self._length and not self.may_finish_a_chunk():
            self.is_paused = True
            return int(pycurl.WRITEFUNC_PAUSE)  # libcurl gives the piece again later
        try:
            return 0 if self._failure else self._cut(piece)
        except ModelcacheError as error:
            self._failure = error.bare()
            return 0  # which makes libcurl end the request

    def _cut(self, piece: memoryview) -> int | None:
        if self._status == 200:  # a proxy ignored Range
            skipped = min(self._before_extent, len(piece))
            self._before_extent -= skipped
            piece = piece[skipped:]
        while piece:
            if not self._remaining:
                return 0
            if self._buffer is None:
                self._length = min(CHUNK_SIZE, self._remaining)
                self._buffer = self._new_buffer(self._length)
                self._room = self._buffer.data
            head = piece[: self._length - self._position]
            piece = piece[len(head) :]
            self._room[self._position : self._position + len(head)] = head
            self._position += len(head)
            if self._position == self._length:
                self._remaining -= self._length
                full, self._buffer, self._position, self._length = self._buffer, None, 0, 0
                self._on_chunk(full)
        return None

    def finish(self, fault: str | None) -> None:
        self._buffer, self._length = None, 0
        self._on_end(self._failure or (self._explain(fault) if self._remaining else None))

    def headers(self) -> dict[str, str]:
        """Those of the answer, with names in lower case."""
        lines = (line.decode("latin-1").partition(":") for line in self._header_lines)
        return {name.lower(): value.strip() for name, _, value in lines}

    def _explain(self, fault: str | None) -> ModelcacheError | Refusal:
        if fault:
            return Unavailable(fault)
        if self._status not in (200, 206):
            return Refusal(self._status, self.headers(), self._error_body)
        if self.object_size is not None and self.object_size < self.extent.stop:
            return Corrupt("it is too short")
        return Unavailable("the body ended early")


class Connections:
    def __init__(self, poll: select.epoll, socket_bytes: int) -> None:
        self._poll = poll
        self._socket_bytes = socket_bytes
        self._windows = Windows()
        self._serving: int | None = None
        self._running: dict[pycurl.Curl, Get] = {}
        self._unused: list[pycurl.Curl] = []
        self.timer: float | None = None
        """When libcurl next wants `advance` to be called."""
        self._multi = pycurl.CurlMulti()
        self._multi.setopt(pycurl.M_MAXCONNECTS, 256)
        self._multi.setopt(pycurl.M_SOCKETFUNCTION, self._watch)
        self._multi.setopt(pycurl.M_TIMERFUNCTION, self._set_timer)

    def start(self, get: Get, socket_bytes: int) -> None:
        """`socket_bytes` asks for a larger receive buffer than the usual one."""

        def on_answer() -> None:
            # libcurl does not say which socket a request is on, but it is the one being served.
            if self._serving is not None:
                self._windows.fix(self._serving, socket_bytes)
                get.round_trip = round_trip(self._serving)

        curl = self._unused.pop() if self._unused else self._new_handle()
        url, headers, proxy, ca_bundle, resolved, connect_to = get.address
        lines = [f"{name}: {value}" for name, value in headers.items()]
        lines.append(f"Range: bytes={get.extent.start}-{get.extent.stop - 1}")
        curl.setopt(pycurl.URL, url)
        curl.setopt(pycurl.HTTPHEADER, lines)
        curl.setopt(pycurl.PROXY, proxy)
        curl.setopt(pycurl.RESOLVE, [f"+{resolved}"] if resolved else [])
        curl.setopt(pycurl.CONNECT_TO, [connect_to] if connect_to else [])
        curl.setopt(pycurl.CAINFO, ca_bundle)
        curl.setopt(pycurl.PROXY_CAINFO, ca_bundle)
        curl.setopt(pycurl.HEADERFUNCTION, functools.partial(get.on_header, on_answer))
        curl.setopt(pycurl.WRITEFUNCTION, get.on_body, use_memoryview=True)
        self._running[curl] = get
        self._multi.add_handle(curl)

    def _new_handle(self) -> pycurl.Curl:
        curl = pycurl.Curl()
        curl.setopt(pycurl.NOSIGNAL, True)
        curl.setopt(pycurl.NOPROXY, "")  # the worker has decided, so the environment must not
        curl.setopt(pycurl.PATH_AS_IS, True)
        curl.setopt(pycurl.HTTP_VERSION, pycurl.CURL_HTTP_VERSION_1_1)
        curl.unsetopt(pycurl.CAPATH)  # with one, each connection parses the bundle again
        curl.setopt(pycurl.BUFFERSIZE, 256 << 10)
        curl.setopt(pycurl.CONNECTTIMEOUT, _CONNECT_SECONDS)
        curl.setopt(pycurl.LOW_SPEED_LIMIT, _TRICKLE_BYTES_PER_SECOND)
        curl.setopt(pycurl.LOW_SPEED_TIME, _STALL_SECONDS)
        curl.setopt(pycurl.SOCKOPTFUNCTION, self._opened)
        return curl

    def _opened(self, fd: Any, _purpose: int) -> int:
        self._windows.opened(fd)
        return 0

    def _watch(self, what: int, fd: int, *_: Any) -> None:
        with suppress(OSError):
            self._poll.unregister(fd)
        if what != pycurl.POLL_REMOVE:
            reads, writes = what & pycurl.POLL_IN, what & pycurl.POLL_OUT
            self._poll.register(fd, (reads and select.EPOLLIN) | (writes and select.EPOLLOUT))
            if reads:  # so it is connected
                self._windows.fix(fd, self._socket_bytes)

    def _set_timer(self, milliseconds: int) -> None:
        self.timer = None if milliseconds < 0 else time.monotonic() + milliseconds / 1000

    def serve(self, fd: int) -> None:
        self._serving = fd
        self._multi.socket_action(fd, 0)
        self._serving = None

    def advance(self) -> None:
        if self.timer is not None and self.timer <= time.monotonic():
            self.timer = None
            self._multi.socket_action(pycurl.SOCKET_TIMEOUT, 0)
        _, succeeded, failed = self._multi.info_read()
        for curl in succeeded:
            self._finish(curl, None)
        for curl, code, message in failed:
            self._finish(curl, None if code == pycurl.E_WRITE_ERROR else message or f"error {code}")

    def resume(self) -> bool:
        """Go on with the paused requests that may. Returns whether any was paused."""
        paused = [(curl, get) for curl, get in self._running.items() if get.is_paused]
        for curl, get in paused:
            if get.may_finish_a_chunk():
                get.is_paused = False
                try:
                    curl.pause(pycurl.PAUSE_CONT)
                except pycurl.error:  # what libcurl had kept for it has ended the request
                    self._finish(curl, None)
        return bool(paused)

    def let_bytes_gather(self, turn_began: float) -> None:
        """When many bodies stream in, a short rest between the loop's turns saves most wake-ups."""
        rest = turn_began + _GATHER_SECONDS - time.monotonic()
        if rest > 0 and len(self._running) >= _GATHER_FROM:
            time.sleep(rest)

    def cancel(self, get: Get) -> None:
        for curl in [curl for curl, running in self._running.items() if running is get]:
            self._finish(curl, "it was cancelled")

    def _finish(self, curl: pycurl.Curl, fault: str | None) -> None:
        self._multi.remove_handle(curl)
        self._unused.append(curl)
        self._running.pop(curl).finish(fault)
