"""A real read through the mount, which is what readiness means.

A process that reads its own FUSE mount cannot die while that request is open, and the request
cannot end once the process is dying. So the read is made by a child that shares no descriptor.
"""

import os
import subprocess

_NAME, _TEXT = ".ready", b"ok\n"
_TIMEOUT_SECONDS = 5


class Probe:
    def __init__(self, mountpoint: str) -> None:
        self._path = os.path.join(mountpoint, _NAME)
        self._reader: subprocess.Popen[bytes] | None = None

    def read(self) -> str | None:
        """Why the mount cannot be read, if it cannot. A reader that is stuck gets no company."""
        stuck = f"a read of {self._path} takes over {_TIMEOUT_SECONDS} s"
        if self._reader and self._reader.poll() is None:
            return stuck
        try:
            self._reader = reader = subprocess.Popen(
                ["cat", self._path],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
            text = reader.communicate(timeout=_TIMEOUT_SECONDS)[0]
        except OSError as error:
            return f"cannot run cat: {error.strerror}"
        except subprocess.TimeoutExpired:
            reader.kill()
            return stuck
        return None if text == _TEXT else text.decode(errors="replace").strip() or stuck
