"""Small real filesystems, and ways to break them."""

import ctypes
import errno
import os
import shutil
import subprocess
from contextlib import contextmanager

from modelcache.host import mount_at
from support import MIB, require


def _run(*command):
    subprocess.run(list(map(str, command)), check=True, capture_output=True, timeout=60)


def wipe(directory):
    """Remove a directory that a running worker may write in, or make again, at any moment."""
    shutil.rmtree(directory.rename(directory.with_name("wiped")))


class Disk:
    """An empty directory that `attach` makes a mount point. Leaving the block unmounts it."""

    def __init__(self, path):
        self.path = path

    def __enter__(self):
        require(os.geteuid() == 0, "root")
        self.path.mkdir(parents=True)
        return self

    def __exit__(self, *_):
        while mount_at(str(self.path)):
            self.detach()

    def attach(self, size=512 * MIB):
        _run("mount", "-t", "tmpfs", "-o", f"size={size}", "disk", self.path)
        return self.path

    def attach_ext4(self, size):
        require(shutil.which("mkfs.ext4") and os.path.exists("/dev/loop-control"), "loop devices")
        image = self.path.with_suffix(".img")
        with image.open("wb") as file:
            file.truncate(size)
        _run("mkfs.ext4", "-q", "-b", 4096, "-m", 0, image)
        _run("mount", "-o", "loop", image, self.path)
        return self.path

    def detach(self):
        _run("umount", "--lazy", "--no-canonicalize", self.path)

    def remount(self, option):
        _run("mount", "-o", f"remount,{option}", self.path)

    def fill(self):
        """Take all the free space. Returns the file that holds it."""
        ballast = self.path / "ballast"
        with ballast.open("ab", buffering=0) as file:
            for step in (MIB, 4096):
                try:
                    while True:
                        file.write(bytes(step))
                except OSError as error:
                    assert error.errno == errno.ENOSPC
        return ballast

    @contextmanager
    def hung(self):
        """Cover the directory with a FUSE mount that nobody serves, so that every call waits."""
        device = os.open("/dev/fuse", os.O_RDWR)
        options = f"fd={device},rootmode=40000,user_id=0,group_id=0,allow_other".encode()
        libc = ctypes.CDLL(None, use_errno=True)
        assert libc.mount(b"hung", bytes(self.path), b"fuse", ctypes.c_ulong(0), options) == 0
        try:
            yield
        finally:
            os.close(device)
            self.detach()
