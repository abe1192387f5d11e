"""Everything that can present a dataset as files: our mount, rclone's, and the local disk."""

import json
import os
import subprocess
import time
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks.datasets import PLAIN, STORE
from modelcache.host import mount_at
from modelcache.snapshot.layout import blob_key
from modelcache.tiers import cap_for
from support import MODELCACHE, cli_json, find_tool, wait_until
from support.cgroups import MemoryCgroup, memory_cgroup

RCLONE_FLAGS = Path(__file__).with_name("rclone_flags.json")
DEPLOYED = ["--vfs-read-chunk-size=128M", "--buffer-size=0"]
# These spare rclone requests and cost it nothing on a bucket that does not change.
TUNED_METADATA = ["--vfs-fast-fingerprint", "--use-server-modtime", "--attr-timeout=1h"]


@dataclass
class LocalDisk:
    cache_dir: Path

    def path(self, dataset):
        return dataset.directory

    def cpu_seconds(self):
        return 0

    def settle(self, dataset):
        """Wait for the work that reading all of the dataset has left in the background."""


@dataclass
class Mounted(LocalDisk):
    root: Path
    group: MemoryCgroup

    def path(self, dataset):
        return self.root / dataset.name

    def cpu_seconds(self):
        return cpu_seconds(self.group)


@dataclass
class Ours(Mounted):
    run_dir: Path

    def path(self, dataset):
        return self.root / "models" / dataset.ref / "main"

    def settle(self, dataset):
        for digest in dataset.digests.values():
            blob = self.cache_dir / blob_key(digest)
            wait_until(blob.exists, f"the final check of {blob}", timeout=300)

    def status(self):
        return cli_json("status", "--run-dir", self.run_dir)


def cpu_seconds(group):
    """User and system time of the group's processes, and of those that they have reaped."""
    stats = (Path(f"/proc/{pid}/stat").read_text() for pid in group.pids())
    ticks = sum(int(field) for stat in stats for field in stat.rpartition(")")[2].split()[11:15])
    return ticks / os.sysconf("SC_CLK_TCK")


def environment(origin):
    return os.environ | {"AWS_CA_BUNDLE": str(origin.ca_bundle)}


def origin_flags(origin, bucket=STORE):
    return ["--origin", f"s3://{bucket}", "--endpoint-url", origin.endpoint]


def rclone_command(origin, *arguments):
    # rclone refuses to start with AWS_CA_BUNDLE set.
    command = ["env", "-u", "AWS_CA_BUNDLE", find_tool("rclone"), "--config=", *arguments]
    command += ["--s3-provider=Minio", "--s3-env-auth", f"--s3-endpoint={origin.endpoint}"]
    return [*command, f"--ca-cert={origin.ca_bundle}"]


def tuned_flags(workload):
    """The best flags that `tune-rclone` found for this workload."""
    return json.loads(RCLONE_FLAGS.read_text())[workload]


@contextmanager
def service(group, command, is_ready, log, **options):
    """Run a server until the block ends. If the block fails, show the end of the server's log."""
    with open(log, "w") as output:
        process = group.popen(command, stdout=output, stderr=output, **options)
    try:
        wait_until(lambda: process.poll() is not None or is_ready(), f"{command} to start", 60)
        assert process.poll() is None, f"{command} ended at once"
        time.sleep(1)  # a node's daemon has finished starting long before a job reads from it
        yield process
    except Exception as error:
        error.add_note(f"OOM kills: {group.oom_kills()}; log: {log.read_text()[-2000:]}")
        raise
    finally:
        process.terminate()
        try:
            process.wait(20)
        except subprocess.TimeoutExpired:
            process.kill()


def _is_readable(path):
    command = ["timeout", "--signal=KILL", "10", "cat", path]
    return subprocess.run(command, capture_output=True).returncode == 0


@contextmanager
def _mount_point(scratch):
    root = scratch / "mount"
    root.mkdir()
    try:
        yield root
    finally:
        if mount_at(str(root)):
            subprocess.run(["umount", "--lazy", root], check=True)


@contextmanager
def ours(bench, origin, *flags, gpus=0, bucket=STORE):
    """A cold `modelcache mount`, in a cgroup of its tier's size."""
    with bench.scratch() as scratch, _mount_point(scratch) as root:
        cache_dir = scratch / "cas"
        with bench.run_dir() as run_dir, memory_cgroup(cap_for(gpus)) as group:
            command = [*MODELCACHE, "mount", root, *origin_flags(origin, bucket), *flags]
            command += ["--cache-dir", cache_dir, "--run-dir", run_dir, "--gpus", gpus]
            ready = partial(_is_readable, root / ".ready")
            with service(group, command, ready, scratch / "log", env=environment(origin)):
                yield Ours(cache_dir, root, group, run_dir)
                assert not group.oom_kills(), "the mount ran out of memory"


@contextmanager
def rclone(bench, origin, flags):
    """A cold `rclone mount`, with no memory limit."""
    with bench.scratch() as scratch, _mount_point(scratch) as root, memory_cgroup() as group:
        command = rclone_command(origin, "mount", f":s3:{PLAIN}", root, *flags)
        command += ["--read-only", "--no-modtime", "--vfs-cache-mode=full"]
        command += [f"--cache-dir={scratch}/cache"]
        with service(group, command, lambda: mount_at(str(root)), scratch / "log"):
            yield Mounted(scratch / "cache", root, group)


def tuned(bench, origin, workload):
    return rclone(bench, origin, [*TUNED_METADATA, *tuned_flags(workload)])
