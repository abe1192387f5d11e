"""A job's volumes as one tree. They apply in order, and a later file replaces an earlier one."""

import io
from collections.abc import Iterable
from posixpath import join
from typing import NamedTuple

from modelcache.errors import ModelcacheError
from modelcache.snapshot.digests import digest_of
from modelcache.snapshot.manifest import File, Manifest
from modelcache.sources import Store
from modelcache.volume_manager import archives, urls
from modelcache.volume_manager.attempt import Attempt
from modelcache.volume_manager.protocol import (
    HubVolume,
    InlineVolume,
    SingleFileVolume,
    Volume,
    ZipUrlVolume,
)
from modelcache.volume_manager.repos import RepoFiles
from modelcache.volume_manager.stock import Stock


class Tree(NamedTuple):
    whole: Manifest
    single_use: Manifest | None
    """Just the files that are for a single use."""
    published: Manifest | None
    """Just the files that come from the origin."""


class Assembly:
    def __init__(self, stock: Stock, origin: Store | None, attempt: Attempt) -> None:
        self._stock = stock
        self._origin = origin
        self._attempt = attempt
        self._files: dict[str, tuple[File, bool]] = {}
        """By path: the file, and whether it is for a single use."""
        self._directories: set[str] = set()
        self._from_origin: set[str] = set()

    def build(self, volumes: list[Volume]) -> Tree:
        for number, volume in enumerate(volumes, 1):
            self._attempt.advance()
            try:
                self._add(volume)
            except ModelcacheError as error:
                raise type(error)(f"volume {number}: {error}") from None
        whole = Manifest.build((file for file, _ in self._files.values()), self._directories)
        kept = {file.blob for file, once in self._files.values() if not once}
        dropped = [file for file, _ in self._files.values() if file.blob not in kept]
        published = [file for file, _ in self._files.values() if file.blob in self._from_origin]
        parts = (Manifest.build(files) if files else None for files in (dropped, published))
        return Tree(whole, *parts)

    def _add(self, volume: Volume) -> None:
        stock, attempt = self._stock, self._attempt
        reusable = volume.usage_type != "single_use"
        match volume:
            case HubVolume():
                repo = RepoFiles(volume)
                attempt.allowance.spend(files=len(repo.contents))
                files = repo.fetch(stock, self._origin, attempt, reusable=reusable)
                self._place(volume, files, [""])
                self._from_origin |= repo.from_origin
            case SingleFileVolume():
                file = urls.download(stock, attempt, volume.url, reusable=reusable)
                attempt.allowance.spend(file.size, files=1)
                self._put(volume.place, file, volume)
            case ZipUrlVolume():
                file = urls.download(stock, attempt, volume.contents, reusable=reusable)
                with stock.path_of(file).open("rb", buffering=0) as raw:
                    tree = archives.unpack(stock, attempt, raw, file.blob, reusable=reusable)
                # A zip can be padded to far more than it holds.
                attempt.allowance.spend(max(0, file.size - sum(f.size for f in tree.files())))
                self._place(volume, tree.files(), tree.empty_dirs)
            case InlineVolume():
                data = archives.decode_inline(volume.contents)
                # It is sent again with every job, so keeping it saves little.
                keep = volume.usage_type == "reusable"
                tree = archives.unpack(
                    stock, attempt, io.BytesIO(data), digest_of(data), reusable=keep
                )
                self._place(volume, tree.files(), tree.empty_dirs)

    def _place(self, volume: Volume, files: Iterable[File], directories: Iterable[str]) -> None:
        place = volume.place
        for file in files:
            self._put(join(place, file.path), file, volume)
        self._directories.update(filter(None, (join(place, d).rstrip("/") for d in directories)))

    def _put(self, path: str, file: File, volume: Volume) -> None:
        plain = File(path, file.size, file.blob, file.table)
        self._files[path] = plain, volume.usage_type == "single_use"
