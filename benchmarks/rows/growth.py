"""Memory in every tier, and what ten times the files, refs or bytes cost. One run of each."""

import json

from benchmarks.contestants import ours, tuned
from benchmarks.datasets import GIB
from benchmarks.harness import drop_pages, memory_peak, read, time_command
from benchmarks.results import SECONDS, Metric, Target, line
from benchmarks.rows.scheduling import TIERS
from modelcache.tiers import cap_for
from support import MIB, MODELCACHE

_PEAK = Metric("MiB", lambda sample: sum(sample.details["peak"].values()) / MIB)
_TENTH = "a tenth as much"


def _watched(mount, action, *arguments, **options):
    with mount as served:
        with memory_peak(served.group) as peak:
            sample = action(served, *arguments, **options)
        peak["kernel"] -= min(peak["kernel"], served.group.reclaim_miscounted_slabs())
    sample.details["peak"] = peak
    return [sample]


def memory(bench):
    dataset = bench.data.shards()
    with bench.origin(dataset, tls=True) as origin:
        for gpus, tier in TIERS.items():
            mounts = {"ours": ours(bench, origin, gpus=gpus)}
            if not gpus:
                mounts["tuned"] = tuned(bench, origin, "shards")
            samples = {
                name: _watched(mount, read, dataset, "shuffled_mmap", ranks=16)
                for name, mount in bench.entrants(mounts).items()
            }
            parts = samples["ours"][0].details["peak"]
            note = ", ".join(f"{kind} {size / MIB:.0f}" for kind, size in parts.items())
            title = f"unreclaimable peak, 16 readers of 150 shards over TLS, {tier}"
            yield line(title, _PEAK, samples, Target(at_most=0.8 * cap_for(gpus) / MIB), note=note)


def _tenfold(title, samples):
    yield line(title, SECONDS, samples, Target(_TENTH, at_most=10))
    yield line("unreclaimable peak in that", _PEAK, samples, Target(_TENTH, at_most=1.25))


def many_files(bench):
    sizes = {"ours": bench.data.small_files(20_000), _TENTH: bench.data.small_files()}
    with bench.origin() as origin:
        samples = {
            name: _watched(ours(bench, origin), read, dataset, "whole_files")
            for name, dataset in sizes.items()
        }
    yield from _tenfold("cold, 20,000 files of 4 KiB in turn", samples)


def many_refs(bench):
    def listing(command_for, count_in):
        def action(mount, count):
            before, sample = mount.cpu_seconds(), time_command(command_for(mount))
            sample.cpu_seconds += mount.cpu_seconds() - before
            assert count_in(sample.details["output"]) == count, "the listing is incomplete"
            return sample

        return action

    actions = {
        "listing of `hub/` among 10,000 refs": listing(
            lambda mount: ["ls", mount.root / "hub"], lambda text: len(text.split())
        ),
        "`modelcache ls` of 10,000 refs": listing(
            lambda mount: [*MODELCACHE, "ls", "--json", "--run-dir", mount.run_dir],
            lambda text: len(json.loads(text)),
        ),
    }
    counts = {"ours": 10_000, _TENTH: 1000}
    stores = {name: bench.data.many_refs(count) for name, count in counts.items()}
    with bench.origin() as origin:

        def mount(name):
            return ours(bench, origin, bucket=stores[name].bucket)

        samples = {
            name: _watched(mount(name), read, stores[name], "whole_files") for name in counts
        }
        yield line("first read of one ref among 10,000", SECONDS, samples, Target(_TENTH))
        for title, action in actions.items():
            samples = {
                name: _watched(mount(name), action, bench.data.scaled(count))
                for name, count in counts.items()
            }
            yield from _tenfold(f"cold {title}", samples)


def huge_blob(bench):
    def run(size):
        dataset = bench.data.blob(size)
        drop_pages(dataset.directory)  # the larger does not fit in memory, so neither starts there
        with bench.origin() as origin:
            return _watched(ours(bench, origin), read, dataset, "sequential", forget=True)

    # The blob and its cached copy take 43 GB, so nothing else stays on disk beside them.
    samples = {_TENTH: run(2 * GIB)}
    bench.data.discard_all()
    try:
        samples = {"ours": run(20 * GIB)} | samples
    finally:
        bench.data.discard_all()
    yield from _tenfold("cold sequential read of 20 GiB", samples)
