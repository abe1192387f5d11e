"""boto3's part of an S3 store: credentials, the endpoint, signing, and what its errors mean."""

import io
import os
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING
from urllib.parse import quote

import boto3
import botocore.session
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.config import Config
from botocore.credentials import ReadOnlyCredentials
from botocore.httpsession import get_cert_path
from botocore.loaders import create_loader
from cachetools.func import ttl_cache

from modelcache.errors import (
    Conflict,
    Denied,
    Invalid,
    ModelcacheError,
    NotFound,
    Throttled,
    Unavailable,
)
from modelcache.sources.retry import CONNECT_SECONDS, STALL_SECONDS

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

_EXPIRED = ("ExpiredToken", "InvalidToken", "TokenRefreshRequired")
# S3 takes a signature for 15 minutes, which must also cover the error of our clock.
_SIGNATURE_SECONDS = 10
# Refused keys make a new session every second, and each would load S3's model for itself.
_LOADER = create_loader()
_SEARCH_PATHS = tuple(_LOADER.search_paths)


class Session:
    """One reading of the AWS configuration. A new one picks up a rotated credentials file."""

    def __init__(self, bucket: str, endpoint_url: str | None, region: str | None) -> None:
        core = botocore.session.get_session()
        _LOADER.search_paths[:] = _SEARCH_PATHS  # every boto3 session adds to them
        core.register_component("data_loader", _LOADER)
        config = Config(
            signature_version="s3v4",
            connect_timeout=CONNECT_SECONDS,
            read_timeout=4 * STALL_SECONDS,  # completing a large upload is silent for a while
            max_pool_connections=64,
            retries={"total_max_attempts": 1},
            request_checksum_calculation="when_required",  # R2 refuses checksum trailers
            response_checksum_validation="when_required",
        )
        try:
            self.client: S3Client = boto3.Session(botocore_session=core).client(
                "s3", endpoint_url=endpoint_url, region_name=region, config=config
            )
        except ValueError as error:
            raise Invalid(f"{error}; --endpoint-url takes a URL like https://host") from None
        if not region and ".r2.cloudflarestorage.com" in self.client.meta.endpoint_url:
            self.client = Session(bucket, endpoint_url, "auto").client
        if region == "auto" and self.client.meta.endpoint_url.endswith(".amazonaws.com"):
            raise Invalid("r2:// needs --endpoint-url https://<account>.r2.cloudflarestorage.com")
        self.client.meta.events.register("before-sign.s3.PutObject", _send_small_body_at_once)
        credentials = core.get_credentials()
        if credentials is None:
            raise Denied("no AWS credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
        self._credentials = credentials
        self.region = self.client.meta.region_name.replace("aws-global", "us-east-1")
        self.ca_bundle = str(
            core.get_config_variable("ca_bundle")
            or os.environ.get("REQUESTS_CA_BUNDLE")
            or get_cert_path(True)
        )
        # boto3 knows the addressing style; asking it once is far cheaper than once per object.
        sample = self.client.generate_presigned_url("get_object", {"Bucket": bucket, "Key": "k"})
        self._base_url = sample.partition("?")[0].removesuffix("k")

    def sign_get(self, key: str) -> tuple[str, Mapping[str, str]]:
        """The URL and headers. `Range` need not be signed, so an object's ranges share them."""
        try:
            keys = self._credentials.get_frozen_credentials()
        except RuntimeError as error:  # botocore's word for keys that are renewed, yet expired
            raise Denied(str(error)) from None
        url = self._base_url + quote(key)
        return url, _signed_headers(url, self.region, keys)


@ttl_cache(maxsize=256, ttl=_SIGNATURE_SECONDS)
def _signed_headers(url: str, region: str, keys: ReadOnlyCredentials) -> Mapping[str, str]:
    request = AWSRequest("GET", url)
    S3SigV4Auth(keys, "s3", region).add_auth(request)
    return dict(request.headers)


def _send_small_body_at_once(request: AWSRequest, **_: object) -> None:
    # Asking leave to send it would double the round trips of a tree of small files.
    if isinstance(request.data, io.BytesIO):
        del request.headers["Expect"]


def error_code(body: bytes) -> str:
    found = re.search(rb"<Code>(\w+)</Code>", body)
    return found[1].decode() if found else ""


def classify(what: str, status: int, code: str) -> ModelcacheError:
    text = f"{what}: HTTP {status} {code}".rstrip()
    # Only the store's own word counts: a proxy's 404 or a missing bucket is a fault.
    if code in ("NoSuchKey", "NoSuchUpload"):
        return NotFound(f"{what} does not exist")
    if status == 412 or code == "ConditionalRequestConflict":
        return Conflict(f"{what} was changed by another writer")
    if status in (401, 403) or code in _EXPIRED:
        return Denied(f"{text}; check the credentials, and that they may list the bucket")
    if code == "NoSuchBucket":
        return Denied(f"{text}; check the bucket's name and --endpoint-url")
    if status == 429 or code == "SlowDown":
        return Throttled(text)
    return Unavailable(text)
