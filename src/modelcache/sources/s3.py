"""A store in an S3 or R2 bucket."""

import io
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import TYPE_CHECKING, Any

from modelcache.content_range import start_and_size
from modelcache.errors import (
    Conflict,
    Corrupt,
    ListingNotPermitted,
    ModelcacheError,
    NotFound,
    NotPermitted,
    Unavailable,
)
from modelcache.locations import Address
from modelcache.snapshot.digests import CHUNK_SIZE
from modelcache.sources.s3_bucket import Bucket
from modelcache.sources.store import Entry, Store, TooLarge
lazy from modelcache.sources.s3_connections import body_of
lazy from modelcache.sources.s3_upload import abort_unfinished, copy, upload

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client


class S3Store(Store):
    def __init__(self, location: str, endpoint_url: str | None, unsigned: bool = False) -> None:
        self.location = location
        self._scheme, _, rest = location.partition("://")
        self.bucket, _, prefix = rest.partition("/")
        self.prefix = prefix + "/" if prefix else ""
        region = "auto" if self._scheme == "r2" else None
        self._bucket = Bucket(self.bucket, endpoint_url, region, unsigned)
        self._roots: dict[str, S3Store] = {}

    def in_bucket(self, bucket: str) -> S3Store:
        """The root of a bucket at the same endpoint, with the same keys. This does no I/O."""
        if bucket not in self._roots:
            root = S3Store(f"{self._scheme}://{bucket}", None)
            root._bucket = self._bucket if bucket == self.bucket else self._bucket.sibling(bucket)
            self._roots.setdefault(bucket, root)
        return self._roots[bucket]

    def address(self, key: str) -> Address:
        """Where and how to GET an object. This blocks at first use, and while keys are renewed."""
        return self._bucket.address(f"{self.location}/{key}", self.prefix + key)

    def refused(
        self, key: str, status: int, headers: Mapping[str, str], body: bytes
    ) -> ModelcacheError:
        """What an answer other than 2xx means. Header names are in lower case. This never blocks.

        A retry needs a new `address`, which may have another region or other keys.
        """
        return self._bucket.refused(f"{self.location}/{key}", status, headers, body)

    def call[T](self, key: str, request: Callable[[S3Client], T]) -> T:
        """Make one botocore request about `key`, under the retry policy."""
        return self._bucket.retrying(lambda: self._bucket.call(f"{self.location}/{key}", request))

    def read_range(self, key: str, offset: int, length: int) -> Iterator[bytes]:
        if not length:
            return
        what, end = f"{self.location}/{key}", offset + length
        with self._bucket.get(what, self.prefix + key, range=f"bytes={offset}-{end - 1}") as answer:
            position, size = start_and_size(answer.status, answer.headers)
            if size is not None and size < end:
                raise Corrupt(f"{what} is too short")
            if position is None or position > offset:
                raise Unavailable(f"{what}: the answer has another range; check any proxy")
            for piece in body_of(answer):
                if wanted := piece[max(offset - position, 0) : end - position]:
                    yield wanted
                position += len(piece)
                if position >= end:
                    return
        raise Unavailable(f"{what}: the body ended early")

    def _read_tagged(self, key: str, limit: int) -> tuple[bytes, str]:
        what = f"{self.location}/{key}"

        def attempt() -> tuple[bytes, str]:
            content = io.BytesIO()
            with self._bucket.get(what, self.prefix + key) as answer:
                size = start_and_size(answer.status, answer.headers)[1] or 0
                for piece in body_of(answer):
                    if max(size, content.tell() + len(piece)) > limit:
                        raise TooLarge(f"{what} is over the limit of {limit} bytes")
                    content.write(piece)
            return content.getvalue(), answer.headers.get("etag", "")

        return self._bucket.retrying(attempt)

    def read(self, key: str, limit: int) -> bytes:
        return self._read_tagged(key, limit)[0]

    def stat(self, key: str) -> Entry | None:
        # Unlike HEAD, a listing tells a missing key from a missing bucket or a proxy's 404.
        try:
            first = next(self._pages(key, MaxKeys=1)).get("Contents", [])
        except ListingNotPermitted:
            return self._bucket.retrying(lambda: self._stat_by_reading(key))
        return next((entry for entry in map(self._entry, first) if entry.key == key), None)

    def _stat_by_reading(self, key: str) -> Entry | None:
        # With no Range, because an empty object has none. The body is left unread.
        what = f"{self.location}/{key}"
        with suppress(NotFound), self._bucket.get(what, self.prefix + key) as answer:
            _, size = start_and_size(answer.status, answer.headers)
            modified = answer.headers.get("last-modified")
            if size is None or modified is None:
                raise Unavailable(f"{what}: the answer is not S3's; check any proxy")
            return Entry(key, size, parsedate_to_datetime(modified).timestamp())
        return None

    def _entry(self, item: Mapping[str, Any]) -> Entry:
        key = item["Key"].removeprefix(self.prefix)
        return Entry(key, item["Size"], item["LastModified"].timestamp())

    def _pages(self, prefix: str, **options: Any) -> Iterator[Mapping[str, Any]]:
        options |= {"Bucket": self.bucket, "Prefix": self.prefix + prefix}

        def list_page(client: S3Client) -> Mapping[str, Any]:
            page = client.list_objects_v2(**options)
            if "IsTruncated" not in page:  # any other XML, or none, parses as an empty listing
                raise Unavailable(f"{self.location}/{prefix}: the answer is not a listing")
            return page

        while True:
            try:
                page = self.call(prefix, list_page)
            except NotPermitted as error:
                raise ListingNotPermitted(f"cannot list {error}") from None
            yield page
            if not page["IsTruncated"]:
                return
            options["ContinuationToken"] = page["NextContinuationToken"]

    def has_any(self, prefix: str) -> bool:
        return any(page.get("Contents") for page in self._pages(prefix, MaxKeys=1))

    def walk(self, prefix: str) -> Iterator[Entry]:
        for page in self._pages(prefix):
            items = page.get("Contents", [])
            yield from (self._entry(item) for item in items if not item["Key"].endswith("/"))

    def children(self, prefix: str) -> Iterator[str]:
        for page in self._pages(prefix, Delimiter="/"):
            keys = [item["Prefix"] for item in page.get("CommonPrefixes", [])]
            keys += [item["Key"] for item in page.get("Contents", [])]
            yield from filter(None, (key.removeprefix(self.prefix + prefix) for key in keys))

    def put(self, key: str, data: bytes) -> None:
        """Store a small object without botocore, which would take most of the time."""
        what = f"{self.location}/{key}"
        self._bucket.retrying(lambda: self._bucket.put(what, self.prefix + key, data))

    def upload(self, key: str, size: int, pieces: Iterable[bytes | memoryview]) -> None:
        upload(self, key, size, pieces)

    def rename(self, source: str, key: str, size: int) -> None:
        copy(self, source, key, size)
        self.delete(source)

    def abort_uploads(self, prefixes: tuple[str, ...]) -> None:
        abort_unfinished(self, prefixes)

    def swap(self, key: str, old: bytes | None, new: bytes) -> None:
        def current() -> tuple[bytes | None, str]:
            with suppress(NotFound):
                return self._read_tagged(key, CHUNK_SIZE)
            return None, ""

        condition: dict[str, Any] = {"IfNoneMatch": "*"}
        if old is not None:
            found, tag = current()
            if found != old:
                raise Conflict(f"{self.location}/{key} was changed by another writer")
            condition = {"IfMatch": tag}
        target = {"Bucket": self.bucket, "Key": self.prefix + key, "Body": new, **condition}
        try:
            self.call(key, lambda client: client.put_object(**target))
        except Conflict, NotFound:
            # A retry conflicts with its own first attempt, if only the answer was lost.
            if current()[0] != new:
                raise Conflict(f"{self.location}/{key} was changed by another writer") from None

    def delete(self, key: str) -> None:
        with suppress(NotFound):
            self.call(key, lambda s3: s3.delete_object(Bucket=self.bucket, Key=self.prefix + key))
