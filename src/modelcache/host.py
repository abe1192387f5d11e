"""What this machine is: its GPUs, its memory limit, its mounts."""

import os
import re
from pathlib import Path
from typing import NamedTuple

_GPU_VENDORS = {"0x10de", "0x1002"}  # NVIDIA, AMD
_GPU_CLASSES = ("0x0300", "0x0302", "0x0380", "0x1200")  # VGA, 3D, display, accelerator


class Mount(NamedTuple):
    device: str
    root: str
    path: str
    fstype: str
    options: str


def count_gpus(pci_devices: Path = Path("/sys/bus/pci/devices")) -> int:
    """Count on the PCI bus, which needs no driver and is visible from any container."""
    return sum(
        (device / "vendor").read_text().strip() in _GPU_VENDORS
        and (device / "class").read_text().startswith(_GPU_CLASSES)
        and not (device / "physfn").exists()
        for device in pci_devices.glob("*")
    )


def mounts() -> list[Mount]:
    """Read from the kernel's table, which answers even when a filesystem hangs."""
    found = []
    for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
        fields = [
            os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda m: bytes([int(m[1], 8)]), field))
            for field in line.split(b" ")
        ]
        found.append(Mount(fields[2], fields[3], fields[4], fields[-3], fields[-1]))
    return found


def mount_at(path: str) -> Mount | None:
    """The topmost mount on exactly this path, which must be free of symlinks."""
    return next((mount for mount in reversed(mounts()) if mount.path == path), None)


def cgroup_memory_limit() -> int | None:
    """The tightest limit on this process's cgroup or an ancestor, under cgroup v1 or v2."""
    limits = []
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        for mount in mounts():
            if mount.fstype == "cgroup2" and not controllers:
                name = "memory.max"
            elif mount.fstype == "cgroup" and "memory" in controllers and "memory" in mount.options:
                name = "memory.limit_in_bytes"
            else:
                continue
            inside = Path(os.path.relpath(group, mount.root))
            files = [Path(mount.path, level, name) for level in (inside, *inside.parents)]
            limits += [file.read_text().strip() for file in files if file.exists()]
    return min((int(limit) for limit in limits if limit.isdecimal()), default=None)


def anonymous_memory() -> int:
    """Bytes of this process that the kernel cannot reclaim."""
    _, resident, shared, *_ = Path("/proc/self/statm").read_text().split()
    return (int(resident) - int(shared)) * os.sysconf("SC_PAGESIZE")
