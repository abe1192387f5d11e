"""Blobs, their chunks and their chunk tables."""

import re
from typing import NamedTuple

from blake3 import blake3

CHUNK_SIZE = 1 << 20
DIGEST_SIZE = 32

_DIGEST = re.compile(r"[0-9a-f]{64}")


def digest_of(data: bytes | memoryview) -> str:
    return blake3(data).hexdigest()


def is_digest(text: str) -> bool:
    return _DIGEST.fullmatch(text) is not None


class BlobSpec(NamedTuple):
    """What a manifest claims of one file's bytes.

    State is keyed by all three fields, so that a false table harms only its own snapshot.
    """

    blob: str
    size: int
    table: str | None = None

    @property
    def chunks(self) -> int:
        return -(-self.size // CHUNK_SIZE)

    @property
    def table_size(self) -> int:
        return self.chunks * DIGEST_SIZE if self.table else 0

    @property
    def key(self) -> str:
        return f"{self.blob}-{self.size}-{self.table or ''}"

    def chunk_length(self, index: int) -> int:
        return min(CHUNK_SIZE, self.size - index * CHUNK_SIZE)


class BlobHasher:
    """Derives a blob's spec and chunk table from its bytes, fed in pieces of any size."""

    def __init__(self) -> None:
        self._whole = blake3()
        self._chunk = blake3()
        self._table = bytearray()
        self.size = 0

    def update(self, data: bytes | memoryview) -> None:
        self._whole.update(data)
        rest = memoryview(data)
        while rest:
            piece = rest[: CHUNK_SIZE - self.size % CHUNK_SIZE]
            rest = rest[len(piece) :]
            self._chunk.update(piece)
            self.size += len(piece)
            if self.size % CHUNK_SIZE == 0:
                self._table += self._chunk.digest()
                self._chunk.reset()

    def table(self) -> bytes:
        """The chunk digests in order; empty for a blob of at most one chunk."""
        if self.size <= CHUNK_SIZE:
            return b""
        return bytes(self._table) + (self._chunk.digest() if self.size % CHUNK_SIZE else b"")

    def spec(self) -> BlobSpec:
        table = self.table()
        return BlobSpec(self._whole.hexdigest(), self.size, digest_of(table) if table else None)
