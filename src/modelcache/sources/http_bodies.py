"""The two things to do with the body of a GET: keep it whole, or cut it into chunks."""

import functools
import io

from modelcache.snapshot.digests import CHUNK_SIZE
from modelcache.sources.buffers import Chunk
from modelcache.sources.http import Response
from modelcache.sources.store import Receiver, TooLarge

_NO_BUFFER = memoryview(b"")


class WholeBody(Response):
    def __init__(self, name: str, limit: int) -> None:
        super().__init__()
        self.content = io.BytesIO()
        self._name = name
        self._limit = limit

    def take(self, piece: memoryview) -> None:
        if max(self.object_size or 0, self.content.tell() + len(piece)) > self._limit:
            raise TooLarge(f"{self._name} is over the limit of {self._limit} bytes")
        self.content.write(piece)


class RangeBody(Response):
    """A buffer is borrowed only once its first byte has come."""

    def __init__(self, offset: int, length: int, receiver: Receiver) -> None:
        super().__init__()
        self.remaining = length
        self.abandoned = False
        self._receiver = receiver
        self._before_range = offset
        self._chunk: Chunk | None = None
        self._buffer = _NO_BUFFER
        self._position = self._wanted = 0

    def is_unwanted(self) -> bool:
        if self._receiver.abandoned:
            self.abandoned = True
        return self.abandoned or super().is_unwanted()

    def on_body(self, piece: memoryview) -> int | None:
        # This runs 65,000 times a GB, so the usual piece costs one frame.
        end = self._position + len(piece)
        if end < self._wanted:
            self._buffer[self._position : end] = piece
            self._position = end
            return None
        return super().on_body(piece)

    def take(self, piece: memoryview) -> int | None:
        if self.status == 200:  # a proxy ignored Range
            skipped = min(self._before_range, len(piece))
            self._before_range -= skipped
            piece = piece[skipped:]
        while piece:
            if not self.remaining:
                return 0
            if self._chunk is None:
                self._chunk, self._wanted = Chunk(), min(CHUNK_SIZE, self.remaining)
                self._buffer = self._chunk.buffer
            head = piece[: self._wanted - self._position]
            piece = piece[len(head) :]
            self._buffer[self._position : self._position + len(head)] = head
            self._position += len(head)
            if self._position == self._wanted:
                self.remaining -= self._wanted
                filled = functools.partial(self._receiver.filled, self._chunk, self._wanted)
                self._chunk, self._position, self._wanted = None, 0, 0
                self.work.add(filled, more_follows=self.remaining > 0)
        return None
