"""The search for rclone's best flags, one workload at a time."""

import json
from functools import partial
from statistics import median

from benchmarks.contestants import RCLONE_FLAGS, TUNED_METADATA, rclone

# name: dataset, reader, processes, TLS
WORKLOADS = {
    "sequential": ("blob", "sequential", 1, False),
    "mmap": ("blob", "shuffled_mmap", 1, False),
    "sequential-tls": ("blob", "sequential", 1, True),
    "mmap-tls": ("blob", "shuffled_mmap", 1, True),
    "shards": ("shards", "shuffled_mmap", 8, False),
}

_STARTS = [
    {"vfs-read-chunk-size": "16M", "vfs-read-chunk-streams": 32, "vfs-read-ahead": "2G"},
    {"vfs-read-chunk-size": "4M", "vfs-read-chunk-streams": 16, "vfs-read-ahead": "2G"},
    {"vfs-read-chunk-size": "4M", "vfs-read-chunk-streams": 16, "vfs-read-ahead": "0"},
]
_CHOICES = {
    "vfs-read-chunk-size": ["2M", "4M", "8M", "16M", "32M"],
    "vfs-read-chunk-streams": [4, 8, 16, 32, 64],
    "vfs-read-ahead": ["0", "64M", "2G"],
    "buffer-size": ["0", "128M"],
    "direct-io": ["true"],
    "async-read": ["false"],
    "use-mmap": ["true"],
}
_FINALISTS = 3


def _flags(choice):
    return " ".join(f"--{name}={value}" for name, value in choice.items())


def tune(bench, workload, save):
    """Vary one flag at a time from the best so far, then rank the leaders by repeated runs."""
    source, reader, ranks, tls = WORKLOADS[workload]
    dataset = getattr(bench.data, source)()
    with bench.origin(dataset, tls=tls) as origin:

        def run(flags):
            mount = rclone(bench, origin, [*TUNED_METADATA, *flags.split()])
            return bench.cold(mount, dataset, reader, ranks=ranks)

        seconds = {}

        def cost(choice):
            if (flags := _flags(choice)) not in seconds:
                seconds[flags] = run(flags).seconds
                print(f"  {dataset.size / seconds[flags] / 1e9:.2f} GB/s {flags}")
            return seconds[flags]

        known = json.loads(RCLONE_FLAGS.read_text())
        holder = [dict(flag[2:].split("=") for flag in known[workload])]
        best = min(holder + _STARTS, key=cost)
        for name, values in _CHOICES.items():
            best = min([best, *(best | {name: value} for value in values)], key=cost)
        leaders = {*sorted(seconds, key=seconds.get)[:_FINALISTS], _flags(holder[0])}
        finals = bench.take_turns({flags: partial(run, flags) for flags in sorted(leaders)})
    medians = {flags: median(s.seconds for s in samples) for flags, samples in finals.items()}
    winner = min(medians, key=medians.get)
    print(f"{workload}: {dataset.size / medians[winner] / 1e9:.2f} GB/s with {winner}")
    if save:
        RCLONE_FLAGS.write_text(json.dumps(known | {workload: winner.split()}, indent=2) + "\n")
