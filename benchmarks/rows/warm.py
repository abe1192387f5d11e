"""Later reads: each contestant's mount is filled once, and stays up for all of its samples."""

from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial

from benchmarks.contestants import LocalDisk, ours, tuned
from benchmarks.harness import drop_pages, read
from benchmarks.results import THROUGHPUT, Metric, Target, line

_READERS = {"sequential": "read", "shuffled_mmap": "shuffled mmap"}


@contextmanager
def _filled(bench, dataset, mounts, reader="sequential"):
    with ExitStack() as stack:
        served = {name: stack.enter_context(cm) for name, cm in bench.entrants(mounts).items()}
        for mount in served.values():
            read(mount, dataset, reader)
        yield served


def _race(bench, served, sample, **options):
    contestants = {name: partial(sample, mount, **options) for name, mount in served.items()}
    return bench.take_turns(contestants)


def passthrough(bench):
    dataset = bench.data.blob()

    def sample(mount, reader, is_hot):
        if is_hot:
            read(mount, dataset, reader)
        else:
            drop_pages(mount.path(dataset))
            drop_pages(mount.cache_dir)
        return read(mount, dataset, reader)

    with bench.origin() as origin:
        mounts = {"ours": ours(bench, origin), "local": nullcontext(LocalDisk(dataset.directory))}
        with _filled(bench, dataset, mounts) as served:
            for is_hot in (True, False):
                for reader, how in _READERS.items():
                    samples = _race(bench, served, sample, reader=reader, is_hot=is_hot)
                    title = f"warm {how}, page cache {'hot' if is_hot else 'dropped'}"
                    yield line(title, THROUGHPUT, samples, Target("local", 0.9))


def no_passthrough(bench):
    dataset = bench.data.blob()

    def sample(mount, is_hot):
        if not is_hot:
            drop_pages(mount.path(dataset))
        return read(mount, dataset, "sequential")

    with bench.origin(dataset) as origin:
        mounts = {
            "ours": ours(bench, origin, "--no-passthrough"),
            "tuned": tuned(bench, origin, "sequential"),
        }
        with _filled(bench, dataset, mounts) as served:
            for is_hot in (False, True):
                samples = _race(bench, served, sample, is_hot=is_hot)
                title = (
                    f"warm read, `--no-passthrough`, mount's pages {'hot' if is_hot else 'dropped'}"
                )
                yield line(title, THROUGHPUT, samples, Target("tuned", 3))


def metadata(bench):
    dataset = bench.data.small_files()
    calls = {
        "stat": ("`stat`", 100_000),
        "listdir": ("`listdir` of 500 names", 1000),
        "missing": ("`stat` of a missing name", 100_000),
    }
    with bench.origin() as origin:
        mounts = {"ours": ours(bench, origin), "local": nullcontext(LocalDisk(dataset.directory))}
        with _filled(bench, dataset, mounts, "whole_files") as served:
            for call, (title, count) in calls.items():
                sample = partial(read, dataset=dataset, reader="metadata", call=call, count=count)
                samples = _race(bench, served, sample)
                each = Metric("µs", lambda sample, count=count: sample.seconds / count * 1e6)
                yield line(f"warm {title}", each, samples, Target("local", at_most=1.5))
