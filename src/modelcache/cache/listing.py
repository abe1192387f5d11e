"""What exists, and how much of it is local."""

import time
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, wait
from contextlib import suppress

import msgspec

from modelcache.cache.index import Snapshot
from modelcache.cache.node import HOLD_OWNER, Node
from modelcache.cache.questions import RECHECK_SECONDS, Pending, blocking
from modelcache.errors import Invalid, ModelcacheError
from modelcache.snapshot import layout
from modelcache.snapshot.refs import Ref

# A size costs two requests a ref, so a large catalog shows it only for refs that were used here.
_MAX_LOOKED_UP = 100
_LOOK_UP_SECONDS = 5


class RefRow(msgspec.Struct):
    ref: str | None
    """None for a cached snapshot that no ref names any more."""
    snapshot: str | None = None
    local_bytes: int = 0
    total_bytes: int | None = None
    pinned: bool = False


class FileRow(msgspec.Struct):
    path: str
    blob: str
    local_bytes: int
    total_bytes: int


def refs(node: Node) -> Iterator[RefRow]:
    """One listing of the origin, joined with what this node knows."""
    paths = sorted(blocking(lambda: node.catalog.keys(layout.REFS), node.settings.read_timeout))
    if len(paths) <= _MAX_LOOKED_UP:
        _look_up(node, [layout.REFS + path for path in paths if _parse(path)])
    known = dict(node.state.rows("SELECT key, snapshot FROM pointers"))
    pinned = {pin.snapshot for pin in node.pins.all() if not pin.owner.startswith(HOLD_OWNER)}
    unnamed = set(node.index.public_ids())

    def row(ref: str | None, id: str | None) -> RefRow:
        if id and (snapshot := node.index.find(id)) and snapshot.public:
            local, total, _ = node.index.usage(snapshot.serial)
            return RefRow(ref, id, local, total, id in pinned)
        return RefRow(ref, id)

    for path in paths:
        if ref := _parse(path):
            id = known.get(layout.REFS + path)
            unnamed.discard(id)
            yield row(str(ref), id)
    for id in sorted(unnamed):
        if (found := row(None, id)).local_bytes or found.pinned:
            yield found


def _parse(path: str) -> Ref | None:
    with suppress(Invalid):
        return Ref.from_path(path)
    return None


def _look_up(node: Node, keys: list[str]) -> None:
    """Resolve and index these refs, all at once, for as long as a person would wait."""
    deadline = time.monotonic() + _LOOK_UP_SECONDS
    for key in keys:
        node.catalog.forget(key)
    while keys and time.monotonic() < deadline:
        waiting = {}
        for key in keys:
            try:
                if id := node.catalog.pointer(key):
                    node.catalog.snapshot(id)
            except Pending as pending:
                waiting[key] = pending.future
            except ModelcacheError:
                continue  # listed without a size; `doctor` says why
        wait(waiting.values(), RECHECK_SECONDS, FIRST_COMPLETED)
        keys = list(waiting)


def files(node: Node, snapshot: Snapshot) -> Iterator[FileRow]:
    for entry in node.index.files(snapshot.serial):
        done = node.state.value("SELECT max(done) FROM stored WHERE blob = ?", entry.blob)
        yield FileRow(entry.path, entry.spec.blob, min(done or 0, entry.size), entry.size)
