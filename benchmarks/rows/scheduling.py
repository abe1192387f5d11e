"""How the worker shares its connections, and how soon it is back after a kill."""

import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median

from benchmarks.contestants import ours
from benchmarks.datasets import PLAIN
from benchmarks.harness import Sample, read, read_together
from benchmarks.origin import LATENCY
from benchmarks.results import THROUGHPUT, Metric, Target, detail, line
from modelcache.settings import format_size
from modelcache.tiers import CAP_BY_GPUS, cap_for
from support import MIB, MODELCACHE, wait_until

SLOW = 10 * MIB
TIERS = {gpus: f"{format_size(cap_for(gpus))} tier" for gpus in sorted([0, *CAP_BY_GPUS])}


def _once_sent(origin, size):
    """A function that waits until the origin has sent `size` bytes more than by now."""
    goal = origin.bytes_sent() + size
    return partial(wait_until, lambda: origin.bytes_sent() >= goal, "the origin to be read")


def kill(bench):
    dataset = bench.data.blob()
    with bench.origin(dataset, for_peers=False) as origin:

        def run():
            with ours(bench, origin) as mount, ThreadPoolExecutor() as pool:
                worker, under_way = (
                    mount.status()["worker_pid"],
                    _once_sent(origin, dataset.size / 4),
                )

                def strike():
                    under_way()
                    os.kill(worker, signal.SIGKILL)
                    return time.monotonic()

                strikes = []
                sample = read(
                    mount,
                    dataset,
                    "sequential",
                    at_start=lambda: strikes.append(pool.submit(strike)),
                )
                assert strikes[0].result() < sample.details["last_read"], "the kill came too late"
            return sample

        samples = bench.take_turns({"ours": run})
    title = "longest wait in a cold read whose worker is killed"
    yield line(title, detail("longest_wait", "s"), samples, Target(at_most=2))


def tiers(bench):
    dataset = bench.data.blob()
    with bench.origin(dataset, rate=SLOW, for_peers=False) as origin:

        def run(gpus):
            return bench.cold(ours(bench, origin, gpus=gpus), dataset, "sequential")

        samples = bench.take_turns({name: partial(run, gpus) for gpus, name in TIERS.items()})
    least = TIERS[0]
    for name, taken in samples.items():
        baseline = {} if name == least else {least: samples[least]}
        title = f"cold read at 10 MiB/s a connection, {name}"
        yield line(title, THROUGHPUT, {"ours": taken} | baseline, Target(least, 1))


def priority(bench):
    dataset = bench.data.blob()
    (name,) = dataset.digests
    # In the part of the blob that a prefetch reaches last, and too far apart to share a request.
    offsets = [dataset.size * percent // 100 // MIB * MIB for percent in range(99, 71, -4)]
    with bench.origin(rate=SLOW) as origin, origin.timer() as seconds:

        def run():
            with ours(bench, origin) as mount:
                under_way = _once_sent(origin, dataset.size / 20)
                command = [*MODELCACHE, "prefetch", dataset.ref, "--run-dir", mount.run_dir]
                with subprocess.Popen(command, stdout=subprocess.DEVNULL) as prefetch:
                    try:
                        options = {"source": str(dataset.directory), "offsets": offsets}
                        sample = read(mount, dataset, "peek", at_start=under_way, **options)
                        assert prefetch.poll() is None, "the prefetch ended before the reads"
                    finally:
                        prefetch.terminate()
            # A chunk that the prefetch had already brought says nothing about priority.
            sample.details["waits"] = [wait for wait in sample.details["waits"] if wait > LATENCY]
            assert sample.details["waits"], "the prefetch was ahead of every read"
            return sample

        def bare():
            wait = seconds(f"/{PLAIN}/{dataset.name}/{name}", MIB)
            return Sample(wait, 0, details={"waits": [wait]})

        samples = bench.take_turns({"ours": run, "a bare GET": bare})
    metric = Metric("ms", lambda sample: median(sample.details["waits"]) * 1000)
    title = "wait for one chunk during a prefetch, at 10 MiB/s a connection"
    yield line(title, metric, samples, Target("a bare GET", at_most=1.5))


def fairness(bench):
    models = [bench.data.blob(), bench.data.large_shards()]
    with bench.origin(*models, rate=SLOW, for_peers=False) as origin:

        def run():
            with ours(bench, origin) as mount:
                taken = read_together(mount, [(dataset, "sequential", {}) for dataset in models])
            first, last = sorted(taken, key=lambda sample: sample.seconds)
            last.details["spread"] = last.seconds / first.seconds
            return last

        samples = bench.take_turns({"ours": run})
    title = "two models of 2 GiB at once, at 10 MiB/s a connection"
    yield line(title, THROUGHPUT, samples)
    metric = detail("spread", "times the faster's")
    yield line("the slower one's time", metric, samples, Target(at_most=1.25))
