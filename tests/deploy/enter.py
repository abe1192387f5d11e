"""Run a command in a root of its own, as a container runtime would: `enter.py PLAN COMMAND...`.

The root holds this machine's programs, read-only, and the plan's mounts with their propagation.
"""

import ctypes
import json
import os
import sys

RDONLY, REMOUNT, BIND, REC = 1, 32, 1 << 12, 1 << 14
PRIVATE, SLAVE, SHARED = 1 << 18, 1 << 19, 1 << 20
PROPAGATION = {"None": PRIVATE, "HostToContainer": SLAVE, "Bidirectional": SHARED}
NEW_MOUNT_NAMESPACE, DETACH = 1 << 17, 2
libc = ctypes.CDLL(None, use_errno=True)


def check(result, what):
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), what)


def mount(source, target, flags, fstype="", options=""):
    names = map(os.fsencode, (source, target, fstype))
    check(libc.mount(*names, flags, options.encode()), target)


def bind(source, target, read_only, propagation="None"):
    os.makedirs(target if os.path.isdir(source) else os.path.dirname(target), exist_ok=True)
    if not os.path.exists(target):
        open(target, "w").close()
    mount(source, target, BIND | REC)
    mount("", target, PROPAGATION[propagation] | REC)
    if read_only:
        mount("", target, REMOUNT | BIND | RDONLY)


def enter(root, mounts, filesystems, writable):
    check(libc.unshare(NEW_MOUNT_NAMESPACE), "unshare")
    holder = root
    while not os.path.ismount(holder):
        holder = os.path.dirname(holder)
    for path in {"/", holder}:
        mount("", path, SLAVE)
    mount("root", root, 0, "tmpfs", "mode=755")
    os.chdir(root)
    for fstype, target, read_only in filesystems:
        os.makedirs(root + target, exist_ok=True)
        mount(fstype, root + target, RDONLY if read_only else 0, fstype)
    for source, target, *options in sorted(mounts, key=lambda each: each[1]):
        if os.path.islink(source) and os.path.dirname(source) == "/":
            os.symlink(os.readlink(source), root + target)
        else:
            bind(source, root + target, *options)
    bind(f"{root}/proc/sys", f"{root}/proc/sys", True)
    # Keeping the old root would keep alive every mount that other tests have at this moment.
    os.mkdir("old")
    check(libc.pivot_root(b".", b"old"), "pivot_root")
    mount("", "/old", SLAVE | REC)
    check(libc.umount2(b"/old", DETACH), "/old")
    if not writable:
        mount("", "/", REMOUNT | BIND | RDONLY)


if __name__ == "__main__":
    enter(**json.loads(sys.argv[1]))
    os.execvp(sys.argv[2], sys.argv[2:])
