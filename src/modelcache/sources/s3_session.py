"""botocore's part of an S3 store: the credentials, the bucket's URL and the proxy."""

import io
import os
from collections.abc import Mapping
from datetime import datetime
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, urlsplit

import botocore.session
from botocore.awsrequest import AWSRequest
from botocore.config import Config
from botocore.httpsession import ProxyConfiguration, get_cert_path
from botocore.loaders import create_loader
from botocore.utils import get_environ_proxies, parse_timestamp

from modelcache.errors import Denied, Invalid
from modelcache.sources.retry import CONNECT_SECONDS, STALL_SECONDS
from modelcache.sources.s3_connections import MAX_IDLE_CONNECTIONS, SPREADING_POOLS, Connections
from modelcache.sources.s3_signing import sign

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

# Refused keys make a new session every second, and each would load S3's model for itself.
_LOADER = create_loader()


class Session:
    """One reading of the AWS configuration. A new one picks up a rotated credentials file."""

    def __init__(
        self, bucket: str, endpoint_url: str | None, region: str | None, unsigned: bool
    ) -> None:
        core = botocore.session.get_session()
        core.register_component("data_loader", _LOADER)
        core.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=_date)
        # botocore itself reads only AWS_DEFAULT_REGION, but the AWS CLI and EKS use AWS_REGION.
        usual = core.get_config_variable("region") or os.environ.get("AWS_REGION") or "aws-global"
        self.region = region or usual.replace("aws-global", "us-east-1")
        self.client = _client(core, endpoint_url, self.region, unsigned)
        if not region and ".r2.cloudflarestorage.com" in self.client.meta.endpoint_url:
            self.region = "auto"
            self.client = _client(core, endpoint_url, self.region, unsigned)
        endpoint = self.client.meta.endpoint_url
        if region == "auto" and endpoint.endswith(".amazonaws.com"):
            raise Invalid("r2:// needs --endpoint-url https://<account>.r2.cloudflarestorage.com")
        self._credentials = None if unsigned else core.get_credentials()
        if self._credentials is None and not unsigned:
            raise Denied(
                "no AWS credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
                "or give --no-sign-request for a public bucket"
            )
        self.ca_bundle = str(
            core.get_config_variable("ca_bundle")
            or os.environ.get("REQUESTS_CA_BUNDLE")
            or get_cert_path(True)
        )
        self._base_url = _bucket_url(self.client, bucket)
        if self._base_url.startswith("https:") and not os.path.isfile(self.ca_bundle):
            raise Invalid(f"the CA bundle {self.ca_bundle} is not a file; check AWS_CA_BUNDLE")
        # These are the steps by which the client has just chosen its own proxy.
        proxies = ProxyConfiguration(get_environ_proxies(endpoint))
        self.proxy: str = proxies.proxy_url_for(self._base_url) or ""
        self.connections = Connections(self._base_url, self.proxy, self.ca_bundle)

        url = urlsplit(self._base_url)
        self._base_path = url.path
        default_port = ":443" if url.scheme == "https" else ":80"
        self._headers = {"host": url.netloc.lower().removesuffix(default_port)}
        self.client.meta.events.register("before-sign.s3.PutObject", _send_small_body_at_once)
        if os.environ.get("AWS_REQUEST_PAYER", "").strip().lower() == "requester":
            self._headers["x-amz-request-payer"] = "requester"
            self.client.meta.events.register("before-call.s3", _agree_to_pay)

    def sign(self, method: str, key: str, body: bytes = b"") -> tuple[str, Mapping[str, str]]:
        """The URL and headers. `Range` need not be signed, so an object's ranges share them."""
        path, headers = quote(key), self._headers
        if self._credentials:
            try:
                keys = self._credentials.get_frozen_credentials()
            except RuntimeError as error:  # botocore's word for keys that are renewed, yet expired
                raise Denied(str(error)) from None
            headers = sign(method, self._base_path + path, headers, body, self.region, keys)
        return self._base_url + path, headers


def _date(text: Any) -> datetime:
    """botocore's own parser takes any format, and so half of the time of a listing."""
    return datetime.fromisoformat(text) if str(text).endswith("Z") else parse_timestamp(text)


def _client(
    core: botocore.session.Session, endpoint_url: str | None, region: str, unsigned: bool
) -> S3Client:
    config = Config(
        signature_version=botocore.UNSIGNED if unsigned else "s3v4",
        s3={"us_east_1_regional_endpoint": "regional"},
        connect_timeout=CONNECT_SECONDS,
        read_timeout=4 * STALL_SECONDS,  # completing a large upload is silent for a while
        max_pool_connections=MAX_IDLE_CONNECTIONS,
        retries={"total_max_attempts": 1},
        request_checksum_calculation="when_required",  # R2 refuses checksum trailers
        response_checksum_validation="when_required",
    )
    try:
        client: Any = core.create_client(
            "s3", endpoint_url=endpoint_url, region_name=region, config=config
        )
    except ValueError as error:
        raise Invalid(f"{error}; --endpoint-url takes a URL like https://host") from None
    # botocore has no public way to choose how it connects.
    client._endpoint.http_session._pool_classes_by_scheme.update(SPREADING_POOLS)
    return client  # type: ignore[no-any-return]


class _Intercepted(Exception):
    """Carries the URL of a request that was never sent."""


def _bucket_url(client: S3Client, bucket: str) -> str:
    """Where botocore would send a GET. A presigned URL would name S3's global host instead."""

    def intercept(params: Mapping[str, Any], **_: object) -> None:
        raise _Intercepted(params["url"])

    client.meta.events.register("before-call.s3.GetObject", intercept)
    try:
        client.get_object(Bucket=bucket, Key="k")
    except _Intercepted as request:
        url = str(request)
    client.meta.events.unregister("before-call.s3.GetObject", intercept)
    return url.removesuffix("k")


def _send_small_body_at_once(request: AWSRequest, **_: object) -> None:
    # Asking leave to send it would double the round trips of a tree of small files.
    if isinstance(request.data, io.BytesIO):
        del request.headers["Expect"]


def _agree_to_pay(params: Mapping[str, Any], **_: object) -> None:
    params["headers"]["x-amz-request-payer"] = "requester"
