"""Taking one fair sample, and taking turns."""

import json
import mmap
import os
import select
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.datasets import Datasets, digest_of
from benchmarks.origin import RATE, shaped_origin
from benchmarks.reserve import RESERVE
from support import MIB
from support.cgroups import memory_cgroup

STEP_TIMEOUT = 300
PEERS = {
    "tuned": "rclone tuned",
    "deployed": "rclone deployed",
    "local": "local disk",
    "s5cmd": "s5cmd cp",
    "cp": "cp",
    "copy": "rclone copy",
}

_READERS = Path(__file__).with_name("readers.py")
_MAP_LOCKED = 0x2000
_PARTIAL_READERS = ("peek", "metadata")


@dataclass
class Sample:
    seconds: float
    cpu_seconds: float
    size: int = 0
    details: dict = field(default_factory=dict)


class Reader:
    """The parent's end of one process of readers.py."""

    def __init__(self, reader, root, names, python=sys.executable, **options):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen([python, "-I", _READERS], text=True, **pipes)
        self.send(json.dumps({"reader": reader, "root": str(root), "names": names, **options}))

    def send(self, line=""):
        print(line, file=self._process.stdin, flush=True)

    def receive(self):
        assert select.select([self._process.stdout], [], [], STEP_TIMEOUT)[0], "a reader hangs"
        line = self._process.stdout.readline()
        assert line, "a reader failed"
        return json.loads(line)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait(STEP_TIMEOUT)


class Bench:
    def __init__(self, work, minio, runs, only_ours, scale):
        self.work, self.runs, self.only_ours = work, runs, only_ours
        self.data = Datasets(work, minio, scale)
        self._minio = minio

    @contextmanager
    def origin(self, *datasets, tls=False, rate=RATE, for_peers=True):
        """The shaped origin, which serves these datasets from memory."""
        for dataset in datasets if for_peers and not self.only_ours else ():
            self.data.share_with_peers(dataset)
        places = self.work, self.data.files, self.data.etags
        with _in_memory(datasets), shaped_origin(*places, self._minio.port, tls, rate) as origin:
            yield origin

    @contextmanager
    def scratch(self):
        with _temporary(self.work / "scratch") as directory:
            yield directory
        RESERVE.refill()

    def run_dir(self):
        return _temporary(None)  # a socket's path must be short

    def entrants(self, contestants):
        return {
            name: contestant
            for name, contestant in contestants.items()
            if not (self.only_ours and name in PEERS)
        }

    def take_turns(self, contestants, once=()):
        """Sample each contestant `runs` times, a different one going first in each round."""
        order = list(self.entrants(contestants))
        samples = {name: [] for name in order}
        for run in range(self.runs):
            for name in order[run % len(order) :] + order[: run % len(order)]:
                if not (run and name in once):
                    samples[name].append(sample := contestants[name]())
                    print(f"  {name}: {sample.seconds:.3f} s, {sample.cpu_seconds:.2f} CPU s")
        return samples

    def cold(self, mount, dataset, reader, **options):
        """Start a mount, read the dataset through it once, and stop it."""
        with mount as served:
            return read(served, dataset, reader, **options)


def read(served, dataset, reader, *, ranks=1, at_start=None, **options):
    """Time `ranks` processes that read the dataset, until the last of them is done."""
    shares = [{"rank": n, "ranks": ranks} for n in range(ranks)] if ranks > 1 else [{}]
    jobs = [(dataset, reader, share | options) for share in shares]
    return max(read_together(served, jobs, at_start), key=lambda sample: sample.seconds)


def read_together(served, jobs, at_start=None):
    """Start a reader for each (dataset, reader, options) at once, and time each."""
    wholly_read = {job[0].name: job[0] for job in jobs if job[1] not in _PARTIAL_READERS}.values()
    size = sum(dataset.size for dataset in wholly_read)
    with ExitStack() as stack:
        readers = [
            stack.enter_context(Reader(reader, served.path(data), list(data.digests), **options))
            for data, reader, options in jobs
        ]
        for reader in readers:
            reader.receive()
        with fair_start(size):
            if at_start:
                at_start()
            cpu_before = served.cpu_seconds()
            timed = _step(readers)
            for dataset in wholly_read:
                served.settle(dataset)
            cpu = served.cpu_seconds() - cpu_before
        for (dataset, *_), reply in zip(jobs, _step(readers), strict=True):
            assert reply["result"].items() <= dataset.digests.items(), "wrong bytes were read"
    start = min(reply["start"] for reply in timed)
    return [Sample(reply["end"] - start, cpu, size, reply["result"] or {}) for reply in timed]


def _step(readers):
    for reader in readers:
        reader.send()
    return [reader.receive() for reader in readers]


@contextmanager
def _temporary(parent):
    with tempfile.TemporaryDirectory(dir=parent) as directory:
        yield Path(directory)


def time_command(command, size=0, limit=None, **options):
    """Time a command from its start to its exit, in a cgroup of `limit` bytes."""
    with memory_cgroup(limit) as group, fair_start(size):
        before, start = os.times(), time.monotonic()
        # Waiting on the pipe wakes us at once, where waiting on the process would poll.
        done = subprocess.run(
            group.wrap(command), capture_output=True, text=True, timeout=STEP_TIMEOUT, **options
        )
        seconds, after = time.monotonic() - start, os.times()
        assert done.returncode == 0, f"{command} ended with {done.returncode}: {done.stderr}"
    return Sample(seconds, sum(after[2:4]) - sum(before[2:4]), size, {"output": done.stdout})


def check_copy(dataset, directory):
    copied = {name: digest_of(directory / name) for name in dataset.digests}
    assert copied == dataset.digests, f"{directory} differs from {dataset.name}"


def fair_start(size):
    """A context in which to move `size` bytes, clear of what earlier samples have left."""
    if not size:
        return nullcontext()
    os.sync()
    return RESERVE.lent(size)


@contextmanager
def _in_memory(datasets):
    """Locked, since some machines reclaim idle pages, and the origin would wait for our disk."""
    with ExitStack() as stack:
        for path in (path for dataset in datasets for path in dataset.paths):
            if path.stat().st_size < MIB:  # each mapping would take a descriptor
                path.read_bytes()
                continue
            with open(path, "rb") as file:
                flags = mmap.MAP_SHARED | _MAP_LOCKED
                stack.enter_context(mmap.mmap(file.fileno(), 0, flags, mmap.PROT_READ))
        yield


def drop_pages(directory):
    """Drop the files under a directory from the page cache, and nobody else's."""
    os.sync()
    for parent, _, names in os.walk(directory):
        for name in names:
            with open(f"{parent}/{name}", "rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@contextmanager
def memory_peak(group):
    """Sample the group's unreclaimable memory; the dictionary holds the parts of the peak."""
    peak, done = {}, threading.Event()

    def watch():
        while not done.wait(0.05):
            peak.update(max(peak, group.unreclaimable_parts(), key=lambda p: sum(p.values())))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield peak
    finally:
        done.set()
        watcher.join()
    peak.update(peak or group.unreclaimable_parts())
