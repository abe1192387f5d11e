"""A node behind a proxy that can break its origin, and ways to watch it."""

import json
import os
import subprocess
import uuid
from contextlib import contextmanager
from threading import Thread

import httpx
from prometheus_client.parser import text_string_to_metric_families

from modelcache.daemon.client import Client
from modelcache.host import describe_process
from modelcache.publish.job import Job
from modelcache.publish.publishing import publish
from modelcache.publish.selection import Selection
from modelcache.sources import open_store
from support import MIB, free_port, noise, wait_until, write_tree
from support.mounts import Mount
from support.proxy import R2Proxy

CACHE_SIZE = 48 * MIB


def model(seed, size=3 * MIB + 7):
    return {"weights": noise(seed, size), "sub dir/config.json": noise(f"{seed} config", 100)}


def size_of(files):
    return sum(map(len, files.values()))


def tree_of(directory):
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {str(path.relative_to(directory)): path.read_bytes() for path in paths}


def cat(path):
    return subprocess.run(["cat", path], capture_output=True, check=True, timeout=60).stdout


def put(store, scratch, files, ref, move=False):
    """Publish from this process, which is quicker than the command. Returns the snapshot id."""
    source = files if isinstance(files, os.PathLike) else scratch / uuid.uuid4().hex
    if source is not files:
        write_tree(source, files)
    options = {"move": move, "repair": False, "job": Job()}
    return publish(store, str(source), ref, Selection((), ()), **options).snapshot


class Origin:
    """A bucket. Nodes reach it through `proxy`; `put` goes round that."""

    def __init__(self, s3, scratch):
        self.bucket = s3.new_bucket()
        self.store = open_store(self.bucket.location, s3.endpoint)
        self.proxy = R2Proxy(s3.port)
        self.endpoint = f"http://127.0.0.1:{self.proxy.server_port}"
        self.location = f"r2://{self.bucket.name}"
        self.flags = ["--origin", self.location, "--endpoint-url", self.endpoint]
        self._scratch = scratch

    def __enter__(self):
        Thread(target=self.proxy.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.proxy.calm()
        self.proxy.shutdown()
        self.proxy.server_close()

    def put(self, files, ref, move=False):
        return put(self.store, self._scratch, files, ref, move)

    @contextmanager
    def failing(self, fault, under="/blobs/"):
        self.proxy.injected.clear()
        self.proxy.fault = lambda method, path: fault if under in path else None
        try:
            yield
        finally:
            self.proxy.calm()

    def wait_for_a_fault(self):
        wait_until(lambda: self.proxy.injected, "a request to meet the fault")


class Node(Mount):
    def __init__(self, root, origin):
        super().__init__(root, origin.flags)
        self.remote = origin
        self.put = origin.put
        self.client = Client(self.run_dir)
        self.address = f"127.0.0.1:{free_port()}"

    def start(self, *flags):
        return super().start("--metrics-address", self.address, "--cache-size", CACHE_SIZE, *flags)

    def http(self, method, path, **options):
        url = f"http://{self.address}{path}"
        return httpx.request(method, url, trust_env=False, timeout=30, **options)

    def metrics(self):
        """{(name, *label values): value}"""
        families = text_string_to_metric_families(self.http("GET", "/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return {(s.name, *s.labels.values()) if s.labels else s.name: s.value for s in samples}

    def count(self, name):
        return self.client.status()[name]

    def is_local(self, ref):
        return self.client.resolve(ref)["complete"]

    def file(self, ref, name="weights"):
        return f"{self.client.resolve(ref)['path']}/{name}"

    def background(self, *arguments, **options):
        """Start a client command. Its errors go to the node's log."""
        options.setdefault("stdout", subprocess.DEVNULL)
        return self.spawn(*arguments, "--run-dir", self.run_dir, **options)

    def empty(self):
        for pin in self.client.status()["pins"]:
            self.client.unpin(pin["ref"], pin["owner"])
        for row in self.client.refs():
            if row["local_bytes"]:
                self.client.evict(row["snapshot"])


class Listener:
    """`modelcache events`, once it is known to be listening."""

    def __init__(self, node):
        self._node = node
        self._path = node.root / f"events-{uuid.uuid4().hex}"
        self._marker = node.put({"marker": b"marker"}, "test/marker")
        with self._path.open("w") as output:
            self.process = node.background("events", stdout=output)
        self.catch_up()

    def catch_up(self):
        before = len(self.of(self._marker))
        client = self._node.client
        wait_until(lambda: client.prefetch(self._marker) and len(self.of(self._marker)) > before)

    def of(self, snapshot):
        events = map(json.loads, self._path.read_text().split("\n")[:-1])
        return [event for event in events if event["snapshot_digest"] == snapshot]

    def until(self, snapshot, state, times=1):
        try:
            wait_until(lambda: [e["state"] for e in self.of(snapshot)].count(state) >= times, state)
        except AssertionError as error:
            doing = [describe_process(self.process.pid, name) for name in ("stat", "wchan")]
            error.add_note(f"The listener wrote {self._path.stat().st_size} bytes, and is: {doing}")
            raise
        return self.of(snapshot)
