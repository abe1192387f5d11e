"""A zip's entries as blobs. No entry's name ever reaches the local filesystem.

The layout is that of `ZipFile.extractall`, which executors use: `..` and a leading slash are
dropped from names, the last of two equal names wins, a symlink becomes a file that holds its
target, and modes are ignored.
"""

import base64
import io
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from modelcache.errors import Corrupt, Invalid
from modelcache.publish.content import Content, Pieces
from modelcache.publish.writer import Writer
from modelcache.snapshot.digests import CHUNK_SIZE
from modelcache.snapshot.manifest import Manifest, check_path
from modelcache.volume_manager.attempt import Attempt
from modelcache.volume_manager.policy import TooLarge
from modelcache.volume_manager.protocol import fingerprint
from modelcache.volume_manager.stock import Stock

_INDEX_BYTES_PER_FILE = 256
# Python inflates bzip2 and LZMA without a bound, so a few kilobytes could take all memory.
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
_ENCRYPTED = 1


class _Entry(Content):
    def refuse_lfs_pointer(self, data: bytes) -> None:
        """A job gets what it sent, whatever that looks like."""


class _BoundedReader(io.BufferedReader):
    """`ZipFile` reads its whole index in one call, before anyone can count the entries."""

    limit = 0

    def read(self, size: int | None = -1) -> bytes:
        if size and size > self.limit:
            raise TooLarge("a zip's list of entries is too long (--max-files)")
        return super().read(size)


def decode_inline(contents: str) -> bytes:
    try:
        return base64.b64decode(contents)
    except ValueError:
        raise Invalid("an inline volume's contents are not base64") from None


def unpack(stock: Stock, attempt: Attempt, raw: Any, digest: str, *, reusable: bool) -> Manifest:
    """The tree in the zip that `raw`, a binary file with this digest, holds."""
    reader = _BoundedReader(raw)
    reader.limit = max(2 * CHUNK_SIZE, attempt.allowance.files_left * _INDEX_BYTES_PER_FILE)
    with _explained("a volume"):
        archive = zipfile.ZipFile(reader)
    with reader, archive:
        entries = archive.infolist()
        attempt.allowance.spend(sum(entry.file_size for entry in entries), len(entries))
        contents, directories = _listing(archive)
        with stock.item(fingerprint("zip", digest), attempt, reusable=reusable) as item:
            if manifest := item.whole():
                return manifest
            stock.make_room(sum(content.size for content in contents))
            try:
                return item.finish(Writer(item.store, attempt).snapshot(contents, directories))
            except Corrupt:
                raise Invalid("a zip's entry is not the size that it claims") from None


def _listing(archive: zipfile.ZipFile) -> tuple[list[Content], set[str]]:
    contents: dict[str, Content] = {}
    directories: set[str] = set()
    for entry in archive.infolist():
        path = "/".join(name for name in entry.filename.split("/") if name not in ("", ".", ".."))
        if entry.filename.endswith("/"):
            directories.add(path)
            continue
        check_path(path)
        if entry.flag_bits & _ENCRYPTED:
            raise Invalid(f"zip entry {path!r} is encrypted")
        if entry.compress_type not in _METHODS:
            raise Invalid(f"zip entry {path!r} is neither stored nor deflated; zip it with deflate")
        contents[path] = _Entry(path, entry.file_size, partial(_read, archive, entry))
    return list(contents.values()), directories - {""}


def _read(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> Pieces:
    with _explained(f"zip entry {entry.filename!r}"), archive.open(entry) as file:
        while piece := file.read(CHUNK_SIZE):
            yield piece


@contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except (
        *(zipfile.BadZipFile, zlib.error, struct.error, EOFError, NotImplementedError),
        *(ValueError, OverflowError, OSError),  # offsets that point outside the file
    ) as error:
        raise Invalid(f"{what} is not valid zip data: {str(error)[:200]}") from None
