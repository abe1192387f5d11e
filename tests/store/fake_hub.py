"""The few Hub routes that publish uses, on loopback, with faults to order."""

import json
import re
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from store.helpers import git_id, hub_hashes

_API = re.compile(r"/api/(\w+)/(.+?)(?:/(revision|tree|auth-check)(?:/(.+))?)?")
_FILE = re.compile(r"/(datasets/)?(.+?)/resolve/(\w+)/(.+)")


class FakeHub(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.commits = {}
        self.revisions = {}
        self.aliases = {}
        self.gate_token = None
        self.faults = defaultdict(list)
        """By file, or "api": what the next requests get. A status, "cut", "flip" or "no-range"."""
        self.downloads = []
        """(path, first byte) of each file request."""

    def push(self, repo, files, branch="main"):
        commit = git_id(repr([hub_hashes(*file) for file in sorted(files.items())]).encode())
        self.commits[commit] = files
        repo = repo if repo.startswith("datasets/") else f"models/{repo}"
        self.revisions.setdefault(repo, {}).update({branch: commit, commit: commit})
        return commit


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _answer(self, status, body=b"", length=None, code=None):
        self.send_response(status)
        self.send_header("Content-Length", len(body) if length is None else length)
        if code:
            self.send_header("X-Error-Code", code)
        self.end_headers()
        self.wfile.write(body)

    def _fault(self, name):
        return self.server.faults[name].pop(0) if self.server.faults[name] else None

    def _is_shut_out(self):
        token = self.server.gate_token
        return token and self.headers["Authorization"] != f"Bearer {token}"

    def do_GET(self):
        path = urlsplit(self.path).path
        if api := _API.fullmatch(path):
            self._api(*api.groups())
        elif self._is_shut_out():
            self._answer(401, code="GatedRepo")
        else:
            *_, commit, name = _FILE.fullmatch(path).groups()
            self._file(commit, unquote(name))

    def _api(self, kind, repo, route, revision):
        hub = self.server
        if status := self._fault("api"):
            return self._answer(status)
        repo = hub.aliases.get(repo, repo)
        if f"{kind}/{repo}" not in hub.revisions:
            return self._answer(401, code="RepoNotFound")
        if route == "auth-check":
            return self._answer(401, code="GatedRepo") if self._is_shut_out() else self._answer(200)
        commit = hub.revisions[f"{kind}/{repo}"].get(unquote(revision or "main"))
        if commit is None:
            return self._answer(404, code="RevisionNotFound")
        answer = {"id": repo, "sha": commit, "gated": bool(hub.gate_token) and "manual"}
        if route == "tree":
            answer = [_listed(*file) for file in hub.commits[commit].items()]
        return self._answer(200, json.dumps(answer).encode())

    def _file(self, commit, path):
        fault = self._fault(path)
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        self.server.downloads.append((path, start))
        if isinstance(fault, int):
            return self._answer(fault)
        start = 0 if fault == "no-range" else start
        body = self.server.commits[commit][path][start:]
        sent = {"cut": body[: len(body) // 2], "flip": body[:-1] + b"?"}.get(fault, body)
        return self._answer(206 if start else 200, sent, len(body))


def _listed(path, data):
    oid, sha256 = hub_hashes(path, data)
    lfs = {"lfs": {"oid": sha256, "size": len(data), "pointerSize": 130}} if sha256 else {}
    return {"type": "file", "path": path, "size": len(data), "oid": oid, **lfs}
