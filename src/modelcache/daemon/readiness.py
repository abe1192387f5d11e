"""Readiness: a real read through the mount.

A process that reads its own FUSE mount cannot die while that request is open, and the request
cannot end once the process is dying. So the read is made by a child that shares no descriptor.
"""

import os
import subprocess
import time

import trio

from modelcache.fs.tree import PROBE_TEXT
from modelcache.fs.views import PROBE_NAME

_TIMEOUT_SECONDS = 5


class Readiness:
    def __init__(self, mountpoint: str) -> None:
        self._path = os.path.join(mountpoint, PROBE_NAME)
        self._turn = trio.Lock()
        self._thread = trio.CapacityLimiter(1)
        self._reader: subprocess.Popen[bytes] | None = None
        self._problem: str | None = None
        self._ended_at = 0.0

    async def problem(self) -> str | None:
        """Why the mount cannot be read, if it cannot. Callers who overlap share one read."""
        asked_at = time.monotonic()
        async with self._turn:
            if self._ended_at < asked_at:
                self._problem = await trio.to_thread.run_sync(self._read, limiter=self._thread)
                self._ended_at = time.monotonic()
            return self._problem

    def _read(self) -> str | None:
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
        return None if text == PROBE_TEXT else text.decode(errors="replace").strip() or stuck
