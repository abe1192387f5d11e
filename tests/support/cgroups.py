"""Real memory cgroups, v1 or v2, made as children of this process's own."""

import os
import re
import signal
import subprocess
import uuid
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from modelcache.host import mounts
from support import wait_until


@cache
def parent_cgroup():
    """The directory in which this process may make memory cgroups, else None."""
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        for mount in mounts():
            own = Path(mount.path, os.path.relpath(group, mount.root))
            if not os.access(own, os.W_OK):
                continue
            if mount.fstype == "cgroup" and "memory" in controllers and "memory" in mount.options:
                return own
            if mount.fstype == "cgroup2" and not controllers and _enable_memory(own):
                return own
    return None


def _enable_memory(own):
    # v2 gives controllers only to the children of the root or of an empty group. Where the group
    # is ours alone, as under `systemd-run --scope -p Delegate=yes`, we step down into a leaf.
    try:
        if "memory" not in (own / "cgroup.controllers").read_text().split():
            return False
        if (own / "cgroup.procs").read_text().split() == [str(os.getpid())]:
            (own / "main").mkdir(exist_ok=True)
            (own / "main/cgroup.procs").write_text(str(os.getpid()))
        (own / "cgroup.subtree_control").write_text("+memory")
    except OSError:
        return False
    return True


class MemoryCgroup:
    def __init__(self, path):
        self.path = path
        self.is_v2 = (path / "memory.max").exists()
        # Joining before exec charges the command's every page to the group.
        self.prefix = ["sh", "-c", 'echo $$ > "$0" && exec "$@"', str(path / "cgroup.procs")]

    def wrap(self, command):
        """The command line that runs `command` inside the group, under the same pid."""
        return [*self.prefix, *map(str, command)]

    def popen(self, command, **options):
        return subprocess.Popen(self.wrap(command), **options)

    def pids(self):
        return [int(pid) for pid in (self.path / "cgroup.procs").read_text().split()]

    def _counters(self, name):
        lines = (self.path / name).read_text().splitlines()
        return {key: int(value) for key, value in map(str.split, lines)}

    def oom_kills(self):
        return self._counters("memory.events" if self.is_v2 else "memory.oom_control")["oom_kill"]

    def unreclaimable_parts(self):
        """Bytes that the kernel could not free at once, by kind."""
        stat = self._counters("memory.stat")
        if self.is_v2:
            kernel = ("slab_unreclaimable", "kernel_stack", "pagetables")
            return {
                "anonymous": stat["anon"] + stat["shmem"],
                "dirty": stat["file_dirty"] + stat["file_writeback"],
                "kernel": sum(stat.get(key, 0) for key in kernel),
                "sockets": stat["sock"],
            }
        return {
            "anonymous": stat["rss"] + stat["shmem"],
            "dirty": stat["dirty"] + stat["writeback"],
            # An upper bound: v1 does not tell reclaimable slabs from the rest.
            "kernel": int((self.path / "memory.kmem.usage_in_bytes").read_text()),
            "sockets": self._socket_bytes(),
        }

    def reclaim_miscounted_slabs(self):
        """Reclaim what v1 counts as kernel memory though it is a cache, and return its size."""
        if self.is_v2:
            return 0
        before = self.unreclaimable_parts()["kernel"]
        (self.path / "memory.force_empty").write_text("1")
        return max(before - self.unreclaimable_parts()["kernel"], 0)

    def unreclaimable(self):
        return sum(self.unreclaimable_parts().values())

    def _socket_bytes(self):
        # v1 leaves TCP buffers out of its count; v2, which production runs, charges them.
        pids = set(self.pids())
        sockets = subprocess.check_output(["ss", "-tnmpHO"], text=True)
        pattern = r"pid=(\d+).*skmem:\(r(\d+),.*,f(\d+),w(\d+),"
        rows = (map(int, row) for row in re.findall(pattern, sockets))
        return sum(sum(sizes) for pid, *sizes in rows if pid in pids)

    def _set_limit(self, limit):
        if self.is_v2:
            memory, swap, swap_limit = "memory.max", "memory.swap.max", 0
        else:
            memory, swap, swap_limit = "memory.limit_in_bytes", "memory.memsw.limit_in_bytes", limit
        (self.path / memory).write_text(str(limit))
        if (self.path / swap).exists():
            (self.path / swap).write_text(str(swap_limit))

    def _remove(self):
        for pid in self.pids():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        with suppress(OSError):  # busy until the last of them has gone
            self.path.rmdir()
        return not self.path.exists()


@contextmanager
def memory_cgroup(limit=None):
    """A group limited to `limit` bytes, with no swap. What is left in it at the end is killed.

    A test starts with `require(parent_cgroup(), "a memory cgroup")`.
    """
    if parent_cgroup() is None:
        raise RuntimeError(
            "cannot make a memory cgroup; run as root, and on cgroup v2 under "
            "`systemd-run --scope -p Delegate=yes`"
        )
    path = parent_cgroup() / f"modelcache-{uuid.uuid4().hex[:12]}"
    path.mkdir()
    group = MemoryCgroup(path)
    try:
        if limit is not None:
            group._set_limit(limit)
        yield group
    finally:
        wait_until(group._remove, f"{path} to empty")
