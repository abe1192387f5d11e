"""Connections to a bucket, and plain requests on them.

A GET through botocore costs several times the CPU of the request itself, so reads and small writes
go straight to urllib3, the library under botocore. Both kinds of connection take turns over the
addresses of the bucket's host: S3 limits what one address serves, and urllib3 would always pick the
first.
"""

import functools
import itertools
import random
import socket
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import urllib3
from botocore import awsrequest
from botocore.httpsession import ProxyConfiguration, create_urllib3_context
from urllib3.exceptions import ConnectTimeoutError, HTTPError, NameResolutionError

from modelcache.errors import Unavailable
from modelcache.sources.retry import CONNECT_SECONDS, STALL_SECONDS

MAX_IDLE_CONNECTIONS = 128
_TRICKLE_BYTES_PER_SECOND = 4096
_READ_SIZE = 64 << 10
# The start is random so that a fleet does not begin at one address.
_turns = itertools.count(random.randrange(1 << 16))


class _Spreading(urllib3.connection.HTTPConnection):
    def _new_conn(self) -> socket.socket:
        name, family = self._dns_host, urllib3.util.connection.allowed_gai_family()
        try:
            found = socket.getaddrinfo(name, self.port, family, socket.SOCK_STREAM)
        except (socket.gaierror, UnicodeError) as error:
            raise NameResolutionError(name, self, socket.gaierror(*error.args)) from None
        # The resolver puts first the family that can be reached. The other is a last resort.
        preferred = sorted({str(entry[4][0]) for entry in found if entry[0] == found[0][0]})
        others = [str(entry[4][0]) for entry in found if entry[0] != found[0][0]]
        turn = next(_turns) % len(preferred)
        *addresses, last = preferred[turn:] + preferred[:turn] + others
        try:
            for self._dns_host in addresses:
                try:
                    return super()._new_conn()
                except ConnectTimeoutError:  # a refused connection is one too
                    continue
            self._dns_host = last
            return super()._new_conn()
        finally:
            self._dns_host = name  # the certificate is checked against it


class _HTTPConnection(_Spreading, awsrequest.AWSHTTPConnection):  # type: ignore[misc]
    pass


class _HTTPSConnection(_Spreading, awsrequest.AWSHTTPSConnection):  # type: ignore[misc]
    pass


class _HTTPPool(urllib3.HTTPConnectionPool):
    ConnectionCls = _HTTPConnection  # type: ignore[assignment]


class _HTTPSPool(urllib3.HTTPSConnectionPool):
    ConnectionCls = _HTTPSConnection  # type: ignore[assignment]


SPREADING_POOLS = {"http": _HTTPPool, "https": _HTTPSPool}


class Connections:
    """A pool for the one host that `base_url` names."""

    def __init__(self, base_url: str, proxy: str, ca_bundle: str) -> None:
        self._base_url = base_url
        self._proxy = proxy
        self._ca_bundle = ca_bundle
        # Only a proxy that relays plain HTTP is told the whole URL.
        relayed = proxy and base_url.startswith("http:")
        self._host_length = 0 if relayed else base_url.index("/", len("https://"))

    @functools.cached_property
    def _pool(self) -> urllib3.HTTPConnectionPool:
        options: dict[str, Any] = {
            "maxsize": MAX_IDLE_CONNECTIONS,
            "timeout": urllib3.Timeout(connect=CONNECT_SECONDS, read=STALL_SECONDS),
            "retries": False,
        }
        if self._base_url.startswith("https:") or self._proxy.startswith("https:"):
            # Given only a path, urllib3 would parse the bundle again for every connection.
            options["ssl_context"] = context = create_urllib3_context()
            context.load_verify_locations(self._ca_bundle)
        manager = urllib3.PoolManager(**options)
        if self._proxy:
            if self._proxy.startswith("https:"):
                options["proxy_ssl_context"] = context
            login = ProxyConfiguration().proxy_headers_for(self._proxy)
            manager = urllib3.ProxyManager(self._proxy, proxy_headers=login, **options)
        manager.pool_classes_by_scheme = SPREADING_POOLS
        return manager.connection_from_url(self._base_url)

    @contextmanager
    def send(
        self, what: str, method: str, url: str, headers: Mapping[str, str], body: bytes | None
    ) -> Iterator[urllib3.BaseHTTPResponse]:
        """One attempt. The connection is used again only if the body is read to its end."""
        try:
            response = self._pool.urlopen(
                method,
                url[self._host_length :],
                body=body,
                headers=headers,
                redirect=False,
                assert_same_host=False,
                preload_content=False,
                decode_content=False,
            )
            try:
                yield response
            finally:
                response.close()
                response.release_conn()
        except (HTTPError, OSError) as error:
            raise Unavailable(f"{what}: {error}") from None


def body_of(response: urllib3.BaseHTTPResponse) -> Iterator[bytes]:
    """The body as it arrives. One that only trickles is a fault, as one that stalls is."""
    waited, received = 0.0, 0
    while True:
        began = time.monotonic()
        if not (piece := response.read1(_READ_SIZE)):
            return
        waited, received = waited + time.monotonic() - began, received + len(piece)
        if waited > STALL_SECONDS:
            if received < waited * _TRICKLE_BYTES_PER_SECOND:
                raise TimeoutError("the answer is too slow")
            waited, received = 0.0, 0
        yield piece
