"""A mount, its origin behind the proxy, and readers that check every byte."""

import itertools
import os
import signal
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from blake3 import blake3
from store.helpers import Origin, serving

from modelcache.daemon.client import Client
from support import MIB, blob_path, flip_byte, noise, wait_until, write_tree
from support.mounts import Mount
from support.proxy import R2Proxy

READER_SECONDS = 100


class Reader(subprocess.Popen):
    """A process of its own, since a stalled page fault holds the GIL that the proxy needs."""

    def __init__(self, way, served, source, seed, names):
        script = Path(__file__).with_name("reader.py")
        command = [sys.executable, "-IS", script, way, served, source, str(seed), *names]
        super().__init__(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    def outcome(self):
        """`ok`, or the name of an errno or signal."""
        try:
            out, errors = self.communicate(timeout=READER_SECONDS)
        finally:
            self.kill()
        assert self.returncode <= 0, errors
        return signal.Signals(-self.returncode).name if self.returncode else out.strip()


@dataclass
class Model:
    node: Node
    ref: str
    id: str
    source: Path
    files: dict
    by_id: bool = False

    @property
    def path(self):
        if self.by_id:
            return self.node.path / "snapshots" / self.id
        return self.node.path / "models" / self.ref / "main"

    def reader(self, *names, way="read", seed=0):
        reader = Reader(way, self.path, self.source, seed, names or self.files)
        self.node.readers.append(reader)
        return reader

    def read(self, *names, **options):
        return self.reader(*names, **options).outcome()

    def on(self, node):
        return replace(self, node=node)

    def cached(self, name):
        return blob_path(self.node.cache, self.files[name])

    def digest(self, name):
        return blake3(self.files[name]).hexdigest()

    def table(self, name):
        return table_of(self.files[name])

    def prefetch(self):
        Client(self.node.run_dir).prefetch(self.ref)
        return self


def table_of(data):
    return b"".join(blake3(data[at : at + MIB]).digest() for at in range(0, len(data), MIB))


class Node(Mount):
    """With a proxy, the origin is the bucket behind it; without, a directory."""

    def __init__(self, root, proxy=None):
        super().__init__(root, proxy and proxy.flags)
        self.proxy = proxy
        self.store = proxy.direct if proxy else Origin(str(self.origin))
        self.readers = []
        self._serials = itertools.count()

    def __exit__(self, *details):
        for reader in self.readers:
            reader.kill()
        super().__exit__(*details)
        assert not (self.proxy and self.proxy.violations)

    def add(self, sizes, ref=None, **options):
        """Publish {name: size} past the proxy. No two calls on a node give the same content."""
        serial = next(self._serials)
        files = {name: noise((serial, name), size) for name, size in sizes.items()}
        source = write_tree(self.root / "sources" / str(serial), files)
        ref = ref or f"org{serial}/model"
        return Model(self, ref, self.store.publish(source, ref, **options).snapshot, source, files)

    def status(self):
        return Client(self.run_dir).status()  # tests poll it, and a command takes a while to start

    def status_after(self, network_bytes):
        """A chunk is counted once it is stored, which may be after its reader has been answered."""
        wait_until(
            lambda: self.status()["network_bytes"] >= network_bytes, "the last chunk's count"
        )
        return self.status()

    def wait_for_log(self, text):
        wait_until(lambda: text in self.log.read_text(), f"{text!r} in the log")


@contextmanager
def proxied(s3):
    bucket = s3.new_bucket()
    with serving(R2Proxy(s3.port)) as proxy:
        proxy.flags = ["--origin", f"r2://{bucket.name}/", "--endpoint-url", proxy.url]
        proxy.direct = Origin(bucket.location, bucket.endpoint)
        try:
            yield proxy
        finally:
            proxy.calm()


def always(fault, where=""):
    return lambda method, path: fault if where in path else None


def first(count, fault, where=""):
    """The first requests for each URL fail."""
    seen = Counter()

    def choose(method, path):
        seen[path] += 1
        return fault if where in path and seen[path] <= count else None

    return choose


def shards(count, size):
    return {f"model-{n + 1:05}-of-{count:05}.safetensors": size for n in range(count)}


def unsound_blobs(store):
    """The files under a final name that do not match it."""
    unsound = []
    for path in Path(store).glob("blobs/blake3/*/*/*"):
        with suppress(FileNotFoundError):  # evicted meanwhile
            if blake3(path.read_bytes()).hexdigest() != path.name:
                unsound.append(path)
    return unsound


def errno_of(call, *arguments):
    try:
        call(*arguments)
    except OSError as error:
        return error.errno
    return None


def _punch_hole(path):
    with open(path, "r+b") as file:
        command = ["fallocate", "--punch-hole", "--length", "4096", "/dev/stdin"]
        subprocess.run(command, stdin=file, check=True)


def _flip(path):
    if size := os.path.getsize(path):
        flip_byte(path, min(size - 1, 40))


def _append(path):
    with open(path, "r+b") as file:
        file.seek(0, os.SEEK_END)
        file.write(b"excess")


DAMAGE = {
    "flip": _flip,
    "hole": _punch_hole,
    "truncate": lambda path: os.truncate(path, 33),
    "append": _append,
    "delete": os.unlink,
}
