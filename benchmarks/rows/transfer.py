"""Commands that move a whole model, timed from start to exit."""

from benchmarks.contestants import environment, origin_flags, rclone_command
from benchmarks.datasets import PLAIN
from benchmarks.harness import check_copy, time_command
from benchmarks.results import THROUGHPUT, Target, line
from modelcache.tiers import DEFAULT_CAP
from support import MODELCACHE

_BUCKET = "uploads"


def publish(bench):
    dataset = bench.data.blob()
    bench.data.make_bucket(_BUCKET)
    with bench.origin(dataset, for_peers=False) as origin:

        def upload(command, limit=None):
            bench.data.empty_bucket(_BUCKET)
            sample = time_command(command, dataset.size, limit, env=environment(origin))
            assert bench.data.stored_bytes(_BUCKET) >= dataset.size, "the upload is short"
            return sample

        command = [*MODELCACHE, "publish", dataset.directory, dataset.ref]
        command += origin_flags(origin, _BUCKET)
        copy = rclone_command(origin, "copy", dataset.directory, f":s3:{_BUCKET}")
        copy += ["--s3-chunk-size=16M", "--s3-upload-concurrency=16", "--s3-no-check-bucket"]
        try:
            samples = bench.take_turns(
                {"ours": lambda: upload(command, DEFAULT_CAP), "copy": lambda: upload(copy)}
            )
        finally:
            bench.data.empty_bucket(_BUCKET)
    yield line("`publish` of 2 GiB", THROUGHPUT, samples, Target("copy", 1))


def pull(bench):
    dataset = bench.data.blob()
    with bench.origin(dataset) as origin:

        def download(command_for, limit=None):
            with bench.scratch() as scratch:
                command = command_for(scratch / "model")
                sample = time_command(command, dataset.size, limit, env=environment(origin))
                check_copy(dataset, scratch / "model")
            return sample

        def command(target):
            flags = ["--to", target, "--cache-dir", target.with_name("cas"), *origin_flags(origin)]
            return [*MODELCACHE, "pull", dataset.ref, *flags]

        def copy(target):
            flags = ["--multi-thread-streams=32", "--multi-thread-chunk-size=16M"]
            return rclone_command(origin, "copy", f":s3:{PLAIN}/{dataset.name}", target, *flags)

        samples = bench.take_turns(
            {"ours": lambda: download(command, DEFAULT_CAP), "copy": lambda: download(copy)}
        )
    yield line("`pull` of 2 GiB", THROUGHPUT, samples, Target("copy", 1))
