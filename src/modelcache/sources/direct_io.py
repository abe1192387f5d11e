"""File I/O around the page cache, which would be charged to the memory cap."""

import ctypes
import errno
import fcntl
import os
from collections.abc import Iterator
from contextlib import suppress

from modelcache.snapshot.digests import CHUNK_SIZE
from modelcache.sources.buffers import Chunk
from modelcache.threads import map_ahead

BLOCK = 4096
_AHEAD = 3

_fallocate = ctypes.CDLL(None, use_errno=True).fallocate64
_fallocate.argtypes = (ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64)


class DirectFile:
    """An open file, closed when its last user lets go, so that no thread loses it mid-call."""

    fd = -1

    def __init__(self, path: str | os.PathLike[str], flags: int = os.O_RDONLY) -> None:
        self.fd = os.open(path, flags, 0o644)
        self._direct = self._set_direct(True)

    def __del__(self) -> None:
        if self.fd >= 0:
            with suppress(OSError):
                os.close(self.fd)

    def _set_direct(self, on: bool) -> bool:
        try:
            fcntl.fcntl(self.fd, fcntl.F_SETFL, os.O_DIRECT if on else 0)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            return False
        return on

    def use_page_cache(self) -> None:
        """Allow reads of any size and alignment."""
        self._direct = self._set_direct(False)

    def read_into(self, buffer: memoryview, offset: int, length: int) -> int:
        """Read into an aligned buffer. Returns less than `length` only at the end of the file."""
        whole_blocks = buffer[: -(-length // BLOCK) * BLOCK]
        return min(os.preadv(self.fd, [whole_blocks], offset), length)

    def write_from(self, buffer: memoryview, offset: int, length: int) -> None:
        """Write from an aligned buffer. A ragged tail goes through the page cache."""
        aligned = length - length % BLOCK
        _write_all(self.fd, buffer[:aligned], offset)
        if aligned < length:
            with open(f"/proc/self/fd/{self.fd}", "r+b", buffering=0) as cached:
                _write_all(cached.fileno(), buffer[aligned:length], offset + aligned)
        if not self._direct:
            os.fdatasync(self.fd)

    def chunks(self) -> Iterator[memoryview]:
        """The whole file, through one reused buffer."""
        offset, chunk = 0, Chunk()
        buffer = chunk.buffer
        while length := self.read_into(buffer, offset, len(buffer)):
            yield buffer[:length]
            if length < len(buffer):
                break
            offset += length

    def chunks_read_ahead(self) -> Iterator[memoryview]:
        """Like `chunks`, but the disk works on the next ones while the caller has this one."""
        offsets = range(0, os.fstat(self.fd).st_size, CHUNK_SIZE)
        if len(offsets) <= _AHEAD:
            yield from self.chunks()
            return

        def load(offset: int) -> tuple[Chunk, int]:
            return (chunk := Chunk()), self.read_into(chunk.buffer, offset, CHUNK_SIZE)

        for chunk, length in map_ahead("read-ahead", load, offsets, _AHEAD):
            yield chunk.buffer[:length]


def allocate(fd: int, size: int) -> None:
    """Take a file's space now, where that can be done. Only a lack of it is an error."""
    # Not posix_fallocate: where a filesystem lacks the call, that writes every block.
    if _fallocate(fd, 0, 0, size) and (code := ctypes.get_errno()) in (errno.ENOSPC, errno.EDQUOT):
        raise OSError(code, os.strerror(code))


def _write_all(fd: int, data: memoryview, offset: int) -> None:
    while data:
        written = os.pwrite(fd, data, offset)
        data, offset = data[written:], offset + written


def sync_directory(path: str | os.PathLike[str]) -> None:
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
