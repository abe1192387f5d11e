"""First reads: a new mount with an empty cache for every sample."""

import os
import shutil
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

from benchmarks.contestants import DEPLOYED, LocalDisk, environment, ours, rclone, tuned
from benchmarks.datasets import PLAIN, STORE
from benchmarks.harness import check_copy, drop_pages, read, time_command
from benchmarks.origin import LATENCY, RATE
from benchmarks.results import SECONDS, THROUGHPUT, Metric, Target, detail, line
from benchmarks.tuning import WORKLOADS
from modelcache.host import mount_at
from modelcache.snapshot.layout import blob_key
from support import MIB, REPO, find_tool


def _against_tuned(bench, origin, workload, dataset, reader, **options):
    return {
        "ours": lambda: bench.cold(ours(bench, origin), dataset, reader, **options),
        "tuned": lambda: bench.cold(tuned(bench, origin, workload), dataset, reader, **options),
    }


def _check_shaping(origin, dataset):
    """Every cold figure depends on the origin being no faster than it is said to be."""
    (name,) = dataset.digests
    with origin.timer() as seconds:
        for size in (min(size * MIB, dataset.size) for size in (4, 16)):
            took = seconds(f"/{PLAIN}/{dataset.name}/{name}", size)
            due = LATENCY + size / RATE
            print(f"  origin: {size / MIB:.0f} MiB in {took * 1000:.0f} ms, {due * 1000:.0f} due")
            assert took > 0.9 * due, "the origin is not shaped"


def one_blob(workload, bench):
    _, reader, _, tls = WORKLOADS[workload]
    dataset = bench.data.blob()
    with bench.origin(dataset, tls=tls) as origin:

        def s5cmd():
            with bench.scratch() as scratch:
                command = [find_tool("s5cmd"), "--endpoint-url", origin.endpoint, "cp"]
                command += ["--concurrency=32", "--part-size=16"]
                command += [f"s3://{PLAIN}/{dataset.name}/*", f"{scratch}/"]
                sample = time_command(command, dataset.size, env=environment(origin))
                check_copy(dataset, scratch)
            return sample

        contestants = _against_tuned(bench, origin, workload, dataset, reader)
        _check_shaping(origin, dataset)
        if not tls:
            contestants["deployed"] = lambda: bench.cold(
                rclone(bench, origin, DEPLOYED), dataset, reader
            )
        if reader == "sequential":
            contestants["s5cmd"] = s5cmd
        samples = bench.take_turns(contestants, once=["deployed"])
    how = "sequential read" if reader == "sequential" else "shuffled mmap"
    title = f"cold {how} of 2 GiB, {'TLS' if tls else 'plain'}"
    targets = Target("tuned", 1.5 if tls else 2), Target("deployed", 15), Target("s5cmd")
    yield line(title, THROUGHPUT, samples, *targets)


def _counting_bytes(origin, contestant, per):
    """The contestant, with the bytes that the origin sent it, divided by `per`, as a detail."""

    def sample():
        before, taken = origin.bytes_sent(), contestant()
        time.sleep(0.1)  # nginx logs the requests that the unmount cut short
        taken.details["fetched"] = (origin.bytes_sent() - before) / per
        return taken

    return sample


def shards(bench):
    dataset = bench.data.shards()
    with bench.origin(dataset) as origin:
        race = _against_tuned(bench, origin, "shards", dataset, "shuffled_mmap", ranks=8)
        race = {name: _counting_bytes(origin, run, dataset.size) for name, run in race.items()}
        # What the readers alone cost, with every page in memory already.
        race["local"] = lambda: read(LocalDisk(None), dataset, "shuffled_mmap", ranks=8)
        samples = bench.take_turns(race)
    title = "cold, 8 processes map 150 shards"
    yield line(title, THROUGHPUT, samples, Target("tuned", 2), Target("local"))
    samples = {name: taken for name, taken in samples.items() if name != "local"}
    fetched = detail("fetched", "times the size")
    yield line("bytes fetched for that", fetched, samples, Target(at_most=1.05))


def odd_sizes(bench):
    dataset = bench.data.odd_sizes()
    with bench.origin(dataset) as origin:
        race = _against_tuned(bench, origin, "sequential", dataset, "sequential")
        samples = bench.take_turns(race)
    yield line("cold, 40 files of odd sizes in turn", THROUGHPUT, samples, Target("tuned"))


@contextmanager
def _volume_with(bench, dataset):
    """A mount point on the local disk that holds the dataset's blobs."""
    with bench.scratch() as directory:
        for name, digest in dataset.digests.items():
            (directory / blob_key(digest)).parent.mkdir(parents=True, exist_ok=True)
            (directory / blob_key(digest)).hardlink_to(dataset.directory / name)
        for blob in (bench.data.files / STORE).glob("blobs/*/*/*/*"):
            if blob.stat().st_nlink == 1:  # a chunk table
                link = directory / blob_key(blob.name)
                link.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(blob, link)
        subprocess.run(["mount", "--bind", directory, directory], check=True)
        try:
            yield directory
        finally:
            subprocess.run(["umount", "--lazy", directory], check=True)


def volume(bench):
    dataset = bench.data.blob()
    ((name, digest),) = dataset.digests.items()
    with bench.origin() as origin, _volume_with(bench, dataset) as directory:

        def mounted():
            drop_pages(directory)
            sample = bench.cold(ours(bench, origin, "--volume", directory), dataset, "sequential")
            assert origin.bytes_sent() < MIB, "the origin served what the volume has"
            return sample

        def cp():
            drop_pages(directory)
            with bench.scratch() as scratch:
                command = ["cp", "--reflink=never", directory / blob_key(digest), scratch / name]
                sample = time_command(command, dataset.size)
                check_copy(dataset, scratch)
            return sample

        samples = bench.take_turns({"ours": mounted, "cp": cp})
    yield line("cold read of 2 GiB from a volume", THROUGHPUT, samples, Target("cp", 0.8))


def gpt2(bench):
    dataset = bench.data.gpt2()
    loaded = dataset.part(["config.json", "model.safetensors"])
    options = {"python": REPO / ".tools/models/bin/python", "source": str(dataset.directory)}
    with bench.origin(dataset) as origin:
        race = _against_tuned(bench, origin, "mmap", loaded, "from_pretrained", **options)
        samples = bench.take_turns(race)
    title = "cold `from_pretrained` and first forward pass, gpt2"
    yield line(title, SECONDS, samples, Target("tuned", at_most=0.5))


def small_files(bench):
    dataset = bench.data.small_files()
    few = dataset.part(list(dataset.digests)[:100])
    with bench.origin(dataset) as origin:
        samples = bench.take_turns(
            {
                "ours": lambda: bench.cold(ours(bench, origin), dataset, "whole_files"),
                "tuned": lambda: bench.cold(tuned(bench, origin, "sequential"), few, "whole_files"),
            },
            once=["tuned"],
        )
    rate = Metric("files/s", lambda sample: sample.size / 4096 / sample.seconds)
    title = "cold, 2,000 files of 4 KiB in turn"
    yield line(title, rate, samples, Target("tuned", 10), note="rclone reads the first 100")


def peek(bench):
    dataset = bench.data.large_shards()
    count = len(dataset.digests)
    with bench.origin(dataset, for_peers=False) as origin:
        for by_mmap in (False, True):

            def run(by_mmap=by_mmap):
                with ours(bench, origin) as mount:
                    source = os.fspath(dataset.directory)
                    sample = read(mount, dataset, "peek", source=source, by_mmap=by_mmap)
                    time.sleep(1)  # whatever the peeks set off in the background counts too
                    bdi = Path("/sys/class/bdi", mount_at(str(mount.root)).device)
                    sample.details["window"] = int((bdi / "read_ahead_kb").read_text()) / 1024
                return sample

            samples = bench.take_turns({"ours": _counting_bytes(origin, run, count)})
            # A fault reads one window; chunk tables and rounding to whole chunks add a little.
            bound = samples["ours"][0].details["window"] + 1 if by_mmap else 4
            title = f"fetched for a 64 KiB header by {'mmap' if by_mmap else '`pread`'}"
            metric = detail("fetched", "MiB a shard", MIB)
            yield line(title, metric, samples, Target(at_most=bound), note="8 shards of 256 MiB")
