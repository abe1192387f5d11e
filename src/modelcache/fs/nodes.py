"""What each node id stands for. The table is on disk, so the next worker knows it too.

A node id is a row and a generation. The row is also `st_ino`, and never changes meaning. The
kernel lets a node be open either cached or passed through, not both, so a file that has to
change mode while it is open moves on to its next generation.
"""

import threading
import time

import msgspec
from cachetools import LRUCache

from modelcache.cache.state import State
from modelcache.snapshot.digests import BlobSpec

ROOT = 1
_ROW_BITS = 52
_GENERATIONS = 1 << (63 - _ROW_BITS)
_BYTES_A_NODE = 1024


class _Node(msgspec.Struct, frozen=True, array_like=True, tag=True, gc=False):
    pass


class Listing(_Node, frozen=True):
    """A directory above the snapshots, whose names come and go."""

    path: tuple[str, ...]


class Folder(_Node, frozen=True):
    """A directory of a snapshot. The kernel wants one node for each place that shows it."""

    view: str
    snapshot: str
    path: str = ""


class Absences(_Node, frozen=True):
    """A directory of `.no_exist` markers."""

    view: str
    snapshot: str
    path: str = ""


class File(_Node, frozen=True):
    """One node for each content, so that equal files share the page cache."""

    spec: BlobSpec
    executable: bool = False


class Link(_Node, frozen=True):
    target: str


class Text(_Node, frozen=True):
    content: str


class HubTree(_Node, frozen=True):
    snapshot: str


class Probe(_Node, frozen=True):
    """A file that the kernel never caches, so that reading it proves the worker alive."""


class Unresolved(_Node, frozen=True):
    """Stands in a listing for a name that only a lookup will ask the origin about."""

    mode: int


Node = Listing | Folder | Absences | File | Link | Text | HubTree | Probe | Unresolved

_decode = msgspec.json.Decoder(Node).decode


def row_of(node_id: int) -> int:
    return node_id & ((1 << _ROW_BITS) - 1)


class Nodes:
    def __init__(self, state: State, session: str, memory: int) -> None:
        self._state = state
        self._lock = threading.Lock()
        self._recent: LRUCache[int, Node] = LRUCache(memory // _BYTES_A_NODE)
        self.fresh = state.value("SELECT value FROM facts WHERE name = 'session'") != session
        """Whether the kernel knows nothing that the table holds."""
        if self.fresh:
            state.atomically(lambda: self._reset(session))
        state.on_lost.append(lambda: self._start_again(session))

    def _start_again(self, session: str) -> None:
        """Old ids are stale from here on, so the kernel looks their names up again."""
        self._state.atomically(lambda: self._reset(session))
        with self._lock:
            self._recent.clear()

    def _reset(self, session: str) -> None:
        for table in ("nodes", "links", "texts", "handles"):
            self._state.run(f"DELETE FROM {table}")
        insert = "INSERT INTO nodes (id, description) VALUES (?, ?)"
        self._state.run(insert, ROOT, msgspec.json.encode(Listing(())))
        # Rows go on from the clock, so that if the table is lost under a live mount, an id that
        # the kernel still holds is unknown instead of being some other file.
        self._state.run(insert, time.time_ns() // 4000, msgspec.json.encode(Probe()))
        self._state.run("REPLACE INTO facts VALUES ('session', ?)", session)

    def find(self, node: Node) -> int | None:
        query = f"SELECT id | (generation << {_ROW_BITS}) FROM nodes WHERE description = ?"
        node_id: int | None = self._state.value(query, msgspec.json.encode(node))
        return node_id

    def id_of(self, node: Node) -> int:
        if node_id := self.find(node):
            return node_id
        self._state.run(
            "INSERT OR IGNORE INTO nodes (description) VALUES (?)", msgspec.json.encode(node)
        )
        return self.id_of(node)

    def get(self, node_id: int) -> Node | None:
        row = row_of(node_id)
        with self._lock:
            node = self._recent.get(row)
        if node is None:
            description = self._state.value("SELECT description FROM nodes WHERE id = ?", row)
            if description:
                node = _decode(description)
                with self._lock:
                    self._recent[row] = node
        return node

    def link(self, node_id: int, parent: int, name: str) -> None:
        """Note a name under which the kernel knows a file."""
        self._state.run("REPLACE INTO links VALUES (?, ?, ?)", row_of(node_id), parent, name)

    def links(self, node_id: int, limit: int = -1) -> list[tuple[int, str]]:
        """The latest first."""
        query = "SELECT parent, name FROM links WHERE node = ? ORDER BY rowid DESC LIMIT ?"
        return self._state.rows(query, row_of(node_id), limit)

    def renew(self, node_id: int) -> bool:
        """Make lookups give a new id in place of this one. False if they already do."""
        return bool(
            self._state.rows(
                f"""UPDATE nodes SET generation = (generation + 1) % {_GENERATIONS}
                WHERE id = ? AND generation = ? RETURNING 1""",
                *(row_of(node_id), node_id >> _ROW_BITS),
            )
        )

    def text_size(self, node_id: int) -> int | None:
        size: int | None = self._state.value(
            "SELECT length(content) FROM texts WHERE node = ?", node_id
        )
        return size

    def store_text(self, node_id: int, content: bytes | bytearray) -> None:
        self._state.run("REPLACE INTO texts VALUES (?, ?)", node_id, content)

    def read_text(self, node_id: int, offset: int, length: int) -> bytes:
        return self._state.read_blob("texts", "content", node_id, offset, length)
