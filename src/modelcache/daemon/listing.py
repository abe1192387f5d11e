"""What exists, and how much of it is local."""

import itertools
from collections.abc import AsyncIterator, Collection, Iterator
from contextlib import suppress

import msgspec
import trio

from modelcache.catalog.catalog import ref_at
from modelcache.catalog.index import Index
from modelcache.daemon.node import Node
from modelcache.errors import ModelcacheError, NotFound
from modelcache.snapshot import layout
from modelcache.snapshot.refs import Ref, Repo

# A size costs two requests a ref, so a large catalog shows it only for refs that were used here.
_MAX_LOOKED_UP = 100
_LOOK_UP_SECONDS = 5
_LOOK_UPS_AT_ONCE = 7
_PAGE = 500


class RefRow(msgspec.Struct):
    ref: str | None
    """None for a cached snapshot that no ref names any more."""
    snapshot: str | None = None
    local_bytes: int = 0
    total_bytes: int | None = None
    pinned: bool = False


class TagRow(RefRow):
    modified: float | None = None
    """When the tag was last written. It is not known while the origin is away."""


class FileRow(msgspec.Struct):
    path: str
    blob: str
    local_bytes: int
    total_bytes: int


async def refs(node: Node, pinned: Collection[str] = ()) -> AsyncIterator[list[RefRow]]:
    """One listing of the origin, joined with what this node knows, a page at a time."""
    catalog, ledger = node.catalog, node.cas.ledger
    paths = sorted(await catalog.in_time(catalog.refs))
    if len(paths) <= _MAX_LOOKED_UP:
        await _look_up(node, list(filter(None, map(ref_at, paths))))
    known = await trio.to_thread.run_sync(catalog.copies.under, layout.REFS)
    cached = set(await trio.to_thread.run_sync(ledger.snapshots, True))

    def row(ref: str | None, id: str | None) -> RefRow:
        usage = ledger.usage(id) if id in cached and id else None
        return RefRow(ref, id, *usage[:2], id in pinned) if usage else RefRow(ref, id)

    named = (row(str(r), known.get(layout.REFS + r.path)) for r in map(ref_at, paths) if r)
    nameless = sorted(cached - {known.get(layout.REFS + path) for path in paths})
    unnamed = (found for id in nameless if (found := row(None, id)).local_bytes or found.pinned)
    async for page in _pages(itertools.chain(named, unnamed)):
        yield page


async def tags(
    node: Node, asked: Repo, pinned: Collection[str] = ()
) -> AsyncIterator[list[TagRow]]:
    """One repo's tags, newest first."""
    catalog, ledger = node.catalog, node.cas.ledger
    dates = await catalog.in_time(lambda: catalog.dated_tags(asked))
    if not dates:
        raise NotFound(f"the origin has no tag of {asked}; see `modelcache doctor {asked}`")
    ordered = sorted(dates, key=lambda ref: (-(dates[ref] or 0), ref.tag))
    await _look_up(node, ordered[:_MAX_LOOKED_UP])
    prefix = f"{layout.REFS}{ordered[0].repo.path}/"
    known = await trio.to_thread.run_sync(catalog.copies.under, prefix)

    def row(ref: Ref) -> TagRow:
        id = known.get(layout.ref_key(ref))
        local, total = usage[:2] if id and (usage := ledger.usage(id)) else (0, None)
        return TagRow(str(ref), id, local, total, id in pinned, dates[ref])

    async for page in _pages(map(row, ordered)):
        yield page


async def _pages[T](rows: Iterator[T]) -> AsyncIterator[list[T]]:
    while page := await trio.to_thread.run_sync(list, itertools.islice(rows, _PAGE)):
        yield page


async def _look_up(node: Node, refs: list[Ref]) -> None:
    """Resolve and index these refs for as long as a person would wait."""
    turns = trio.CapacityLimiter(_LOOK_UPS_AT_ONCE)

    async def look_up(ref: Ref) -> None:
        with suppress(ModelcacheError):  # it is listed without a size, and `doctor` says why
            async with turns:
                if id := await node.catalog.names.snapshot_at(layout.ref_key(ref), fresh=True):
                    await node.catalog.snapshots.get(id)

    with trio.move_on_after(_LOOK_UP_SECONDS):
        async with trio.open_nursery() as nursery:
            for ref in refs:
                nursery.start_soon(look_up, ref)


async def files(node: Node, index: Index) -> AsyncIterator[list[FileRow]]:
    def rows() -> Iterator[FileRow]:
        for page in itertools.batched(index.files(), _PAGE, strict=False):
            done = node.cas.ledger.done_of(file.blob for file in page)
            yield from (FileRow(f.path, f.blob, min(done[f.blob], f.size), f.size) for f in page)

    async for page in _pages(rows()):
        yield page
