"""GETs on libcurl, which decrypts TLS at about half the CPU cost of Python's `ssl`."""

import socket
from collections.abc import Callable, Mapping
from typing import Any

import pycurl

from modelcache.errors import Unavailable
from modelcache.sources.retry import CONNECT_SECONDS, STALL_SECONDS
from modelcache.tiers import SOCKET_BUFFER

_TRICKLE_BYTES_PER_SECOND = 4096
_ERROR_BODY_LIMIT = 4096

Sink = Callable[[memoryview], int | None]
"""Takes the next piece of a body. Returning 0 ends the transfer early."""


class Response:
    def __init__(self) -> None:
        self.status = 0
        self.headers: dict[str, str] = {}
        self.error_body = b""


class HttpClient:
    """A pool of connections, as wide as its callers are many."""

    def __init__(self, ca_bundle: str) -> None:
        self._ca_bundle = ca_bundle
        self._idle: list[pycurl.Curl] = []

    def _connection(self) -> pycurl.Curl:
        try:
            return self._idle.pop()
        except IndexError:
            curl = pycurl.Curl()
        curl.setopt(pycurl.NOSIGNAL, True)
        curl.setopt(pycurl.PATH_AS_IS, True)
        curl.setopt(pycurl.HTTP_VERSION, pycurl.CURL_HTTP_VERSION_1_1)
        curl.setopt(pycurl.CAINFO, self._ca_bundle)
        curl.setopt(pycurl.BUFFERSIZE, 128 << 10)
        curl.setopt(pycurl.CONNECTTIMEOUT, CONNECT_SECONDS)
        curl.setopt(pycurl.LOW_SPEED_LIMIT, _TRICKLE_BYTES_PER_SECOND)
        curl.setopt(pycurl.LOW_SPEED_TIME, STALL_SECONDS)
        curl.setopt(pycurl.SOCKOPTFUNCTION, _bound_socket_buffer)
        return curl

    def get(
        self, url: str, headers: Mapping[str, str], sink_for: Callable[[Response], Sink]
    ) -> Response:
        """Send a GET. On success the body goes to the sink that `sink_for` makes for it."""
        response = Response()
        sink: Sink | None = None
        raised: BaseException | None = None

        def on_header(line: bytes) -> None:
            name, _, value = line.decode("latin-1").partition(":")
            if name.startswith("HTTP/"):
                response.status = int(name.split()[1])
            else:
                response.headers[name.lower()] = value.strip()

        def on_error_body(piece: memoryview) -> int | None:
            response.error_body += piece
            return 0 if len(response.error_body) > _ERROR_BODY_LIMIT else None

        def on_body(piece: memoryview) -> int | None:
            nonlocal sink, raised
            try:
                if sink is None:
                    sink = sink_for(response) if response.status in (200, 206) else on_error_body
                return sink(piece)
            except BaseException as error:  # pycurl would print it and carry on
                raised = error
                return 0

        curl = self._connection()
        curl.setopt(pycurl.URL, url)
        curl.setopt(pycurl.HTTPHEADER, [f"{name}: {value}" for name, value in headers.items()])
        curl.setopt(pycurl.HEADERFUNCTION, on_header)
        curl.setopt(pycurl.WRITEFUNCTION, on_body, use_memoryview=True)
        try:
            curl.perform()
        except pycurl.error as error:
            if raised:
                raise raised from None
            if error.args[0] != pycurl.E_WRITE_ERROR:
                raise Unavailable(error.args[1]) from None
        finally:
            sink = raised = None
            curl.unsetopt(pycurl.WRITEFUNCTION)
            self._idle.append(curl)
        return response


def _bound_socket_buffer(fd: Any, _purpose: int) -> int:
    # Left alone, the kernel grows each buffer to 6 MiB and charges it to the cgroup.
    connection = socket.socket(fileno=fd)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, SOCKET_BUFFER)
    connection.detach()
    return 0
