"""Holds a real S3 server's clients to R2's rules for writing, and injects faults."""

import http.client
import sys
import time
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from support import MIB
from support.s3 import DUMMY_AWS

_KEYS = Credentials(DUMMY_AWS["AWS_ACCESS_KEY_ID"], DUMMY_AWS["AWS_SECRET_ACCESS_KEY"])
_PASSED_ON = ("range", "if-match", "if-none-match", "x-amz-copy-source", "x-amz-copy-source-range")


class R2Proxy(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, upstream_port):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream = f"127.0.0.1:{upstream_port}"
        self.fault = lambda method, path: None
        """Gives a status to answer with, "reset", "lose-answer" or None."""
        self.violations = []
        self.requests = []
        self.part_sizes = defaultdict(dict)
        self.written_at = {}

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def _answer(self, status, headers=(), body=b"<Error><Code>Injected</Code></Error>"):
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in ("content-length", "transfer-encoding", "connection"):
                self.send_header(name, value)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    def _broken_rule(self, query, body):
        if "/auto/s3/" not in self.headers["Authorization"]:
            return "the region is not auto"
        if "x-amz-trailer" in self.headers or "x-amz-sdk-checksum-algorithm" in self.headers:
            return "a checksum trailer"
        if "uploadId" in query:
            sizes = self.server.part_sizes[query["uploadId"][0]]
            if self.command == "PUT":
                first, _, last = self.headers.get("x-amz-copy-source-range", "")[6:].partition("-")
                sizes[int(query["partNumber"][0])] = (
                    int(last) - int(first) + 1 if last else len(body)
                )
            elif self.command == "POST":
                *full, last = (size for _, size in sorted(sizes.items()))
                if len(set(full)) > 1 or any(size < max(last, 5 * MIB) for size in full):
                    return f"parts of {sizes}"
        return None

    def _is_too_soon(self, path, query):
        if self.command != "PUT" or query:
            return False
        if time.monotonic() - self.server.written_at.get(path, -1) < 1:
            return True
        self.server.written_at[path] = time.monotonic()
        return False

    def _relay(self):
        length = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length)
        url = urlsplit(self.path)
        query = parse_qs(url.query, keep_blank_values=True)
        self.server.requests.append((self.command, self.path))
        fault = "reset" if len(body) < length else self.server.fault(self.command, self.path)
        self.close_connection = fault in ("reset", "lose-answer")
        if fault == "reset":
            return
        if rule := self._broken_rule(query, body):
            self.server.violations.append(rule)
            fault = 400
        if isinstance(fault, int) or self._is_too_soon(url.path, query):
            self._answer(fault if isinstance(fault, int) else 429)
            return
        headers = {k: v for k, v in self.headers.items() if k.lower() in _PASSED_ON}
        request = AWSRequest(
            self.command, f"http://{self.server.upstream}{self.path}", headers, body
        )
        S3SigV4Auth(_KEYS, "s3", "us-east-1").add_auth(request)
        connection = http.client.HTTPConnection(self.server.upstream)
        connection.request(self.command, self.path, body, dict(request.headers))
        response = connection.getresponse()
        answer = response.status, response.getheaders(), response.read()
        connection.close()
        if fault != "lose-answer":
            self._answer(*answer)

    do_GET = do_PUT = do_POST = do_DELETE = _relay
