"""Reaching one bucket: its session, its region and its keys.

Requests leave by three ways: botocore calls, plain requests, and addresses for fetchers. Every
refusal comes back to `Bucket.refused`, so that what one way learns (the bucket is in another
region, the keys were rotated) holds for all of them.
"""

import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any

lazy from botocore.exceptions import BotoCoreError, ClientError, ParamValidationError
lazy from botocore.parsers import ResponseParserError
lazy from urllib3 import BaseHTTPResponse

from modelcache.errors import Denied, Invalid, ModelcacheError, NotPermitted, Unavailable
from modelcache.locations import Address
from modelcache.sources.retry import retrying
from modelcache.sources.s3_answers import Moved, classify, error_code, region_named
lazy from modelcache.sources.s3_session import Session

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client


_RELOAD_SECONDS = 1
# Keys that may not list get this refusal for every name that is missing, so it is seldom news.
_RELOAD_IF_NOT_PERMITTED_SECONDS = 30
_ERROR_BODY_LIMIT = 4096

# AWS reserves these endings for things that sign or list in ways of their own.
_UNSUPPORTED = {
    "--x-s3": "an S3 Express directory bucket",
    "--xa-s3": "an S3 Express access point",
    "--op-s3": "an S3 on Outposts access point",
    "--ol-s3": "an Object Lambda access point",
    "--table-s3": "an S3 Tables bucket",
    ".mrap": "a Multi-Region Access Point",
}


class Bucket:
    def __init__(
        self, name: str, endpoint_url: str | None, region: str | None, unsigned: bool
    ) -> None:
        if name.startswith("arn:"):
            raise Invalid(
                "an access point cannot be given by its ARN; "
                "use its alias, as in s3://name-abc123-s3alias/prefix"
            )
        for ending, kind in _UNSUPPORTED.items():
            if name.endswith(ending):
                raise Invalid(f"{name} is {kind}, which is not supported; use an ordinary bucket")
        self.name = name
        self._endpoint_url = endpoint_url
        self._region = region
        self._unsigned = unsigned
        self._lock = threading.Lock()
        self._session: Session | None = None
        self._session_at = 0.0

    def sibling(self, name: str) -> Bucket:
        return Bucket(name, self._endpoint_url, self._region, self._unsigned)

    def _connect(self) -> Session:
        # botocore is slow to import, which a restarted worker's warm readers are spared.
        with self._lock:
            if (session := self._session) is None:
                session = Session(self.name, self._endpoint_url, self._region, self._unsigned)
                session.client.meta.events.register_first("needs-retry.s3", _raise_refusal)
                self._session, self._session_at = session, time.monotonic()
            return session

    def _with_session[T](self, what: str, use: Callable[[Session], T]) -> T:
        try:
            return use(self._session or self._connect())
        except _Refusal as refusal:
            raise self.refused(what, *refusal.args) from None
        except Exception as error:
            translated = _translated(what, self.name, error)
            if translated is None:
                raise
            raise self._noted(translated) from None

    def _noted(self, error: ModelcacheError) -> ModelcacheError:
        """After a denial, have the next request read the keys again."""
        if isinstance(error, Denied):
            routine = isinstance(error, NotPermitted)
            pause = _RELOAD_IF_NOT_PERMITTED_SECONDS if routine else _RELOAD_SECONDS
            if time.monotonic() - self._session_at > pause:
                self._session = None
        return error

    def refused(
        self, what: str, status: int, headers: Mapping[str, str], body: bytes
    ) -> ModelcacheError:
        session = self._session
        region = region_named(status, headers, body)
        if region and region != (session.region if session else self._region):
            self._region, self._session = region, None
            return Moved(f"{what}: the bucket is in the region {region}")
        return self._noted(classify(what, status, error_code(body), self._unsigned))

    def retrying[T](self, attempt: Callable[[], T]) -> T:
        """Apply the retry policy. What the bucket forbids is final, unless the keys change."""

        def outcome() -> T | NotPermitted:
            session = self._session
            try:
                return attempt()
            except NotPermitted as error:
                if session and session is not self._session:
                    raise Unavailable(str(error)) from None
                return error

        if isinstance(result := retrying(outcome), NotPermitted):
            raise result
        return result

    def address(self, what: str, key: str) -> Address:
        return self._with_session(
            what, lambda s: Address(*s.sign("GET", key), s.proxy, s.ca_bundle)
        )

    def call[T](self, what: str, request: Callable[[S3Client], T]) -> T:
        """One attempt at a botocore request."""
        return self._with_session(what, lambda session: request(session.client))

    def get(self, what: str, key: str, **extra: str) -> AbstractContextManager[BaseHTTPResponse]:
        return self._send(what, "GET", key, None, extra)

    def put(self, what: str, key: str, data: bytes) -> None:
        with self._send(what, "PUT", key, data, {}) as response:
            response.drain_conn()

    @contextmanager
    def _send(
        self, what: str, method: str, key: str, data: bytes | None, extra: Mapping[str, str]
    ) -> Iterator[BaseHTTPResponse]:
        """One attempt at a request, and one more if that finds the bucket in another region."""
        for may_follow in (True, False):
            pool, url, signed = self._with_session(
                what, lambda s: (s.connections, *s.sign(method, key, data or b""))
            )
            with pool.send(what, method, url, {**signed, **extra}, data) as response:
                if response.status in (200, 206):
                    yield response
                    return
                body = response.read(_ERROR_BODY_LIMIT)
            error = self.refused(what, response.status, response.headers, body)
            if not (may_follow and isinstance(error, Moved)):
                raise error


class _Refusal(Exception):
    """Carries the status, the headers and the body of an answer out of botocore."""


def _raise_refusal(response: Any, **_: object) -> None:
    # This comes before botocore's own redirects, whose result the other requests would not learn.
    if response:
        answer, parsed = response
        # The parsed status is 500 where S3 has put an error in the body of a 200.
        if (status := parsed["ResponseMetadata"]["HTTPStatusCode"]) >= 300:
            raise _Refusal(status, answer.headers, answer.content)


def _translated(what: str, bucket: str, error: Exception) -> ModelcacheError | None:
    match error:
        case Denied():
            return error
        case ClientError():  # from the service that hands out temporary keys
            status = error.response["ResponseMetadata"]["HTTPStatusCode"]
            code = error.response["Error"].get("Code", "")
            refused = status in (400, 401, 403) and code != "Throttling"
            return (Denied if refused else Unavailable)(f"{what}: cannot get credentials: {error}")
        case ParamValidationError():
            return Invalid(f"{bucket!r} does not name a valid bucket")
        case ResponseParserError():
            return Unavailable(f"{what}: the answer is not S3's; check any proxy")
        case BotoCoreError():
            return Unavailable(f"{what}: {error}")
    return None
