"""A real kernel mount, run by the real commands."""

import os
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

from modelcache.host import mount_at
from support import MODELCACHE, cli, cli_json, require, wait_until, write_tree


def require_fuse():
    require(os.access("/dev/fuse", os.R_OK | os.W_OK), "/dev/fuse")


def children_of(pid, module):
    """The ids of a process's children that run `python -m module`."""
    found = []
    for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
        with suppress(OSError):
            if module in Path(f"/proc/{child}/cmdline").read_text().split("\0"):
                found.append(int(child))
    return found


class Mount:
    """A node under `root`. Use it as a context manager, which always unmounts."""

    def __init__(self, root, origin_flags=None):
        self.root = Path(root)
        self.path = self.root / "mnt"
        self.cache = self.root / "cache"
        self.run_dir = self.root / "run"
        self.origin = self.root / "origin"
        self.origin_flags = origin_flags or ["--origin", self.origin]
        self.log = self.root / "log"
        self.process = None
        self._started = []

    def __enter__(self):
        require_fuse()
        self.root.mkdir(parents=True, exist_ok=True)
        return self

    def __exit__(self, *_):
        self.stop()
        log = self.log.read_text() if self.log.exists() else ""
        print(log[-5000:])
        assert "Traceback" not in log

    @property
    def worker_flags(self):
        return [*self.origin_flags, "--cache-dir", self.cache, "--run-dir", self.run_dir]

    def spawn(self, *arguments, prefix=(), **options):
        """Start a modelcache command that teardown will end. `prefix` wraps it."""
        with self.log.open("a") as log:
            command = [*prefix, *MODELCACHE, *arguments]
            process = subprocess.Popen(list(map(str, command)), stderr=log, **options)
        self._started.append(process)
        return process

    def start(self, *flags, **options):
        """Run `modelcache mount`, and wait until it serves."""
        served = self.times_served()
        self.process = self.spawn("mount", self.path, *self.worker_flags, *flags, **options)
        self.wait_for_worker(served, self.process)
        return self

    def start_keeper(self, *flags, **options):
        return self.spawn("keeper", self.path, "--run-dir", self.run_dir, *flags, **options)

    def start_worker(self, *flags, **options):
        """Run `modelcache serve`, and wait until it serves."""
        served = self.times_served()
        process = self.spawn("serve", *self.worker_flags, *flags, **options)
        self.wait_for_worker(served, process)
        return process

    def times_served(self):
        return self.log.read_text().count(f"serving {self.path} ") if self.log.exists() else 0

    def wait_for_worker(self, served_before, process=None):
        def serving():
            assert process is None or process.poll() is None, self.log.read_text()
            return self.times_served() > served_before

        wait_until(serving, "a worker", timeout=120)

    @property
    def worker_pid(self):
        """Of `modelcache mount`."""
        return wait_until(lambda: children_of(self.process.pid, "modelcache.daemon"))[0]

    @property
    def keeper_pid(self):
        return wait_until(lambda: children_of(self.process.pid, "modelcache.keeper"))[0]

    def restart_worker(self, how=signal.SIGKILL):
        served = self.times_served()
        os.kill(self.worker_pid, how)
        self.wait_for_worker(served)

    def stop(self):
        for process in self._started:
            process.terminate()
        for process in self._started:
            with suppress(subprocess.TimeoutExpired):
                process.wait(30)
            process.kill()
            process.wait()
        self._started.clear()
        if mount_at(str(self.path)):
            subprocess.run(["fusermount3", "-uz", self.path], check=True)

    def publish(self, files, ref="org/model", *flags):
        """Publish {path: bytes}, and return the snapshot's directory in the mount."""
        source = self.root / "sources" / os.urandom(4).hex()
        write_tree(source, files)
        result = cli_json("publish", source, ref, *self.origin_flags, *flags)
        return self.path / "snapshots" / result["snapshot"]

    def cli(self, *arguments, **options):
        """Run a client command against this mount."""
        return cli(*arguments, "--run-dir", self.run_dir, **options)

    def json(self, *arguments, **options):
        return cli_json(*arguments, "--run-dir", self.run_dir, **options)

    def status(self):
        return self.json("status")
