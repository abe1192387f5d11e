"""What a bucket's refusals mean, whether botocore, a plain GET or a fetcher received them."""

import re
from collections.abc import Mapping

from modelcache.errors import (
    Conflict,
    Corrupt,
    Denied,
    ModelcacheError,
    NotFound,
    NotPermitted,
    Throttled,
    Unavailable,
)

_EXPIRED = ("ExpiredToken", "InvalidToken", "TokenRefreshRequired")
# A region becomes part of a host name, so nothing else may pass for one.
_REGION = r"[A-Za-z0-9][A-Za-z0-9-]{0,62}"
_REGION_IN_BODY = re.compile(f"<Region>({_REGION})</Region>|The ({_REGION}) location constraint")


class Moved(Unavailable):
    """The bucket is in another region, where the next request will go."""


def error_code(body: bytes) -> str:
    found = re.search(rb"<Code>(\w+)</Code>", body)
    return found[1].decode() if found else ""


def region_named(status: int, headers: Mapping[str, str], body: bytes) -> str | None:
    """The bucket's region, from an answer that may say that the request went to another one."""
    if status not in (301, 302, 307, 400):
        return None
    if re.fullmatch(_REGION, region := headers.get("x-amz-bucket-region", "")):
        return region
    found = _REGION_IN_BODY.search(body.decode("latin-1"))
    # A bucket in S3's first region has no location constraint.
    return (found[1] or found[2]).replace("unspecified", "us-east-1") if found else None


def classify(what: str, status: int, code: str, unsigned: bool = False) -> ModelcacheError:
    text = f"{what}: HTTP {status} {code}".rstrip()
    # Only the store's own word counts: a proxy's 404 or a missing bucket is a fault.
    if code in ("NoSuchKey", "NoSuchUpload"):
        return NotFound(f"{what} does not exist")
    if status == 412 or code == "ConditionalRequestConflict":
        return Conflict(f"{what} was changed by another writer")
    if status == 416:
        return Corrupt(f"{what} is too short")
    if status in (401, 403) or code in _EXPIRED:
        kind = NotPermitted if code == "AccessDenied" else Denied
        if unsigned:
            return kind(f"{text}; if the bucket is not public, leave out --no-sign-request")
        if kind is Denied:
            return Denied(f"{text}; check the credentials")
        # S3's answer is the same for each of these causes.
        return NotPermitted(
            f"{text}; check the credentials' policy, and that they may list the bucket; "
            "a requester-pays bucket needs AWS_REQUEST_PAYER=requester"
        )
    if code == "NoSuchBucket":
        return Denied(f"{text}; check the bucket's name and --endpoint-url")
    if status == 429 or code == "SlowDown":
        return Throttled(text)
    return Unavailable(text)
