"""Every row, in the order of the table. A row takes the bench and yields its lines."""

from functools import partial

from benchmarks.rows import cold, growth, interfaces, scheduling, transfer, warm

ROWS = {
    "cold-read": partial(cold.one_blob, "sequential"),
    "cold-mmap": partial(cold.one_blob, "mmap"),
    "cold-read-tls": partial(cold.one_blob, "sequential-tls"),
    "cold-mmap-tls": partial(cold.one_blob, "mmap-tls"),
    "shards": cold.shards,
    "odd-sizes": cold.odd_sizes,
    "volume": cold.volume,
    "gpt2": cold.gpt2,
    "small-files": cold.small_files,
    "peek": cold.peek,
    "warm": warm.passthrough,
    "no-passthrough": warm.no_passthrough,
    "metadata": warm.metadata,
    "publish": transfer.publish,
    "pull": transfer.pull,
    "kill": scheduling.kill,
    "tiers": scheduling.tiers,
    "priority": scheduling.priority,
    "fairness": scheduling.fairness,
    "calls": interfaces.calls,
    "job": interfaces.repeated_job,
    "memory": growth.memory,
    "many-files": growth.many_files,
    "many-refs": growth.many_refs,
    "huge-blob": growth.huge_blob,
}
