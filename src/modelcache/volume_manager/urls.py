"""A URL's content as a blob.

Every job sends its own request, so the server decides each time who may have it. Bytes are reused,
or resumed, only for the very same URL and a strong ETag that the server has just confirmed. A URL
may be a secret: messages name only its host, and records only its fingerprint.
"""

import re
import time
import uuid
from contextlib import closing
from typing import Any

import httpx

from modelcache.errors import Invalid, ModelcacheError, NotFound, Unavailable
from modelcache.publish.content import Pieces
from modelcache.snapshot.manifest import File
from modelcache.sources.retry import backoff
from modelcache.volume_manager.attempt import Attempt
from modelcache.volume_manager.guard import GuardedTransport
from modelcache.volume_manager.item import Item
from modelcache.volume_manager.policy import Forbidden
from modelcache.volume_manager.protocol import fingerprint
from modelcache.volume_manager.stock import Stock

_TRIES = 5
_MAX_REDIRECTS = 20
# This ends a silent connection, which is then made again. A slow one may take as long as it likes.
_TIMEOUT = httpx.Timeout(120, connect=15)
_STRONG_ETAG = re.compile(r"(?!W/)[!-~]{1,500}")
_ROOM_CHECK_BYTES = 64 << 20


def download(stock: Stock, attempt: Attempt, url: str, *, reusable: bool) -> File:
    try:
        return _Download(stock, attempt, httpx.URL(url), reusable).run()
    except (httpx.InvalidURL, UnicodeError):
        raise Invalid("a volume's URL, or one that it redirects to, is malformed") from None


class _Download:
    def __init__(self, stock: Stock, attempt: Attempt, url: httpx.URL, reusable: bool) -> None:
        self._stock = stock
        self._attempt = attempt
        self._url = url
        self._host = url.host
        self._reusable = reusable
        self._own_key = uuid.uuid4().hex
        self._furthest = 0
        """How far a download that can be resumed has come."""

    def run(self) -> File:
        transport = GuardedTransport(self._attempt.policy.allowed_networks)
        with (
            self._stock.turns.take(fingerprint("asking", str(self._url)), self._attempt),
            httpx.Client(transport=transport, timeout=_TIMEOUT) as client,
        ):
            failures = 0
            while True:
                before = self._furthest
                try:
                    return self._try(client)
                except Unavailable:
                    self._attempt.advance()
                    failures = 1 if self._furthest > before else failures + 1
                    if failures >= _TRIES:
                        raise
                    time.sleep(backoff(failures))

    def _try(self, client: httpx.Client) -> File:
        url = self._url
        try:
            for _ in range(_MAX_REDIRECTS + 1):
                self._attempt.advance()
                self._host, source = url.host, fingerprint(str(url))
                headers = {"Accept-Encoding": "identity"} | self._conditions(source)
                tracing = {"trace": self._watch_connection}
                with client.stream("GET", url, headers=headers, extensions=tracing) as response:
                    if not response.next_request:
                        return self._take(response, source)
                    url = response.next_request.url
        except httpx.HTTPError as error:  # its text may quote the URL
            problem = type(error).__name__
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                problem = "its certificate is not trusted for that name"
            raise Unavailable(f"the download from {self._host!r} failed ({problem})") from None
        finally:
            self._attempt.watch(None)
        raise Invalid(f"{self._url.host!r} redirects more than {_MAX_REDIRECTS} times")

    def _watch_connection(self, event: str, details: dict[str, Any]) -> None:
        if event == "connection.connect_tcp.complete":
            self._attempt.watch(details["return_value"].get_extra_info("socket"))
            self._attempt.advance()

    def _conditions(self, source: str) -> dict[str, str]:
        if latest := self._stock.latest_from(source):
            item, etag = latest
            if item.whole():
                return {"If-None-Match": etag}
            if received := item.received:
                return {"If-Range": etag, "Range": f"bytes={received}-"}
        return {}

    def _take(self, response: httpx.Response, source: str) -> File:
        status, asked = response.status_code, response.request.headers
        etag: str | None = response.headers.get("ETag", "")
        if status == 304 and "If-None-Match" in asked:
            etag = asked["If-None-Match"]
        elif status in (206, 416) and "If-Range" in asked:
            etag = asked["If-Range"]
        elif status != 200:
            raise self._refusal(status)
        elif not _STRONG_ETAG.fullmatch(etag or ""):
            etag = None
        key = fingerprint("url", source, etag) if etag else self._own_key
        with self._stock.item(key, self._attempt, reusable=self._reusable and bool(etag)) as item:
            if etag:
                item.came_from(source, etag)
            if file := item.file():
                return file
            if status == 200 or not _continues(response, item.received, etag):
                item.start_over()
                if status != 200:
                    raise Unavailable(f"{self._host!r} did not resume the download")
            return self._receive(response, item, resumable=bool(etag))

    def _receive(self, response: httpx.Response, item: Item, *, resumable: bool) -> File:
        encoding = _encoding(response)
        if encoding not in ("identity", "gzip", "deflate"):  # the rest can inflate without bound
            raise Invalid(f"{self._host!r} sent the content encoding {encoding[:40]!r}; use gzip")
        start, length = item.received, int(response.headers.get("Content-Length", 0))
        self._attempt.allowance.check(start + length, files=1)
        self._stock.make_room(length)

        def pieces() -> Pieces:
            position, checked = start, start + length
            for piece in response.iter_bytes():
                position += len(piece)
                self._attempt.allowance.check(position)
                if position > checked:
                    self._stock.make_room(_ROOM_CHECK_BYTES)
                    checked = position + _ROOM_CHECK_BYTES
                yield piece
                if resumable and encoding == "identity":
                    self._furthest = max(self._furthest, position)
            # A cancel closes the connection, which a body with no length takes for its end.
            self._attempt.advance()

        try:
            with closing(pieces()) as rest:
                return item.adopt(item.spool(rest), self._attempt)
        finally:
            if not resumable or encoding != "identity":
                item.start_over()

    def _refusal(self, status: int) -> ModelcacheError:
        message = f"{self._host!r} answered HTTP {status}"
        if status in (401, 403):
            return Forbidden(f"{message}; the URL's signature may have expired")
        if status in (404, 410):
            return NotFound(f"{message}; check the URL")
        return Unavailable(message) if status >= 500 or status in (408, 429) else Invalid(message)


def _encoding(response: httpx.Response) -> str:
    return str(response.headers.get("Content-Encoding") or "identity").lower()


def _continues(response: httpx.Response, received: int, etag: str | None) -> bool:
    """Whether this is all the rest of the same bytes. Some servers ignore If-Range."""
    span = re.fullmatch(r"bytes (\d+)-(\d+)/(\d+)", response.headers.get("Content-Range", ""))
    if response.status_code != 206 or not span or _encoding(response) != "identity":
        return False
    first, last, size = map(int, span.groups())
    return (first, last + 1) == (received, size) and response.headers.get("ETag") == etag
