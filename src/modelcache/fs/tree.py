"""The tree as the kernel asks about it: names, attributes and listings, by node id.

Calls wait on the local disk only. One that needs a source raises `Pending`.
"""

import errno
import stat
import threading
import time
from bisect import bisect_right
from typing import NamedTuple

import msgspec
from blake3 import blake3
from cachetools import LRUCache

from modelcache.cache.index import Entry, Snapshot
from modelcache.cache.node import Node as CacheNode
from modelcache.fs.nodes import (
    Absences,
    File,
    Folder,
    HubTree,
    Link,
    Listing,
    Node,
    Nodes,
    Probe,
    Text,
    Unresolved,
    row_of,
)
from modelcache.fs.views import Views, is_fixed

FOREVER = 1e9
PROBE_TEXT = b"ok\n"
_BRIEFLY = 1
# Content has no date. This one is after 1980, which zip files cannot go below.
_CONTENT_TIME_NS = 946_684_800 * 10**9
_PAGE = 32
_DOTS = 2
_BYTES_A_NAME = 300


class Refused(Exception):
    def __init__(self, code: int) -> None:
        self.code = code


class Attributes(NamedTuple):
    node_id: int
    """0 for a name that does not exist."""
    entry_seconds: float
    mode: int = 0
    size: int = 0
    modified_ns: int = _CONTENT_TIME_NS
    seconds: float = FOREVER


class Listed(NamedTuple):
    name: str
    attributes: Attributes
    position: int


class Tree:
    def __init__(self, cache: CacheNode, nodes: Nodes, memory: int) -> None:
        self._state = cache.state
        self._index = cache.index
        self._catalog = cache.catalog
        self._views = Views(cache.catalog)
        self._nodes = nodes
        self._lock = threading.Lock()
        self._listings: LRUCache[int, list[tuple[int, str, Node]]] = LRUCache(
            memory, lambda names: min((len(names) + 1) * _BYTES_A_NAME, memory // 2)
        )

    def node(self, node_id: int) -> Node:
        if (node := self._nodes.get(node_id)) is None:
            raise Refused(errno.ESTALE)
        return node

    def _snapshot(self, id: str) -> Snapshot:
        if snapshot := self._index.find(id) or (id and self._catalog.snapshot(id)):
            return snapshot
        raise Refused(errno.ESTALE)

    def lookup(self, parent: int, name: str) -> Attributes:
        child: Node | None
        match directory := self.node(parent):
            case Folder(_, snapshot, path):
                entry = self._index.entry(self._snapshot(snapshot).serial, path, name)
                child = entry and _node_for(directory, entry)
            case Absences():
                child = self._absences(directory).get(name)
            case Listing(path):
                child = self._views.child(path, name)
                if not is_fixed(path):
                    if child is None:
                        return Attributes(0, _BRIEFLY)
                    brief = path == ("private",)
                    seconds = _BRIEFLY if brief else self._catalog.keep_seconds
                    return self._entry(parent, name, child, seconds)
            case _:
                raise Refused(errno.ESTALE)
        return self._entry(parent, name, child, FOREVER) if child else Attributes(0, FOREVER)

    def _entry(self, parent: int, name: str, node: Node, seconds: float) -> Attributes:
        if isinstance(node, File):
            # Linked first, so that a renewal either is seen here or invalidates this name.
            self._nodes.link(self._nodes.id_of(node), parent, name)
        node_id = self._nodes.id_of(node)
        attributes = self._attributes(node_id, node)._replace(entry_seconds=seconds)
        # An entry carries the node id as its st_ino, so a renewed node must be asked again.
        return attributes if row_of(node_id) == node_id else attributes._replace(seconds=0)

    def getattr(self, node_id: int) -> Attributes:
        return self._attributes(row_of(node_id), self.node(node_id))

    def _attributes(self, node_id: int, node: Node) -> Attributes:
        directory, file = stat.S_IFDIR | 0o555, stat.S_IFREG | 0o444
        match node:
            case File(spec, executable):
                return Attributes(node_id, 0, file | 0o111 * executable, spec.size)
            case Listing(path) if not is_fixed(path):
                # A new mtime is what makes the kernel drop its copy of the listing.
                return Attributes(node_id, 0, directory, 0, time.time_ns(), _BRIEFLY)
            case Listing() | Folder() | Absences():
                return Attributes(node_id, 0, directory)
            case Link(target):
                return Attributes(node_id, 0, stat.S_IFLNK | 0o777, len(target))
            case Text(content):
                return Attributes(node_id, 0, file, len(content))
            case Probe():
                return Attributes(node_id, 0, file, len(PROBE_TEXT))
            case HubTree(snapshot):
                return Attributes(node_id, 0, file, self._hub_tree_size(node_id, snapshot))
            case Unresolved(mode):
                return Attributes(node_id, 0, mode | 0o444, seconds=0)

    def _hub_tree_size(self, node_id: int, snapshot: str) -> int:
        if (size := self._nodes.text_size(node_id)) is not None:
            return size
        text = bytearray(b'{"format_version":1,"files":{')
        for entry in self._index.files(self._snapshot(snapshot).serial):
            facts = {"size": entry.size, "blob_id": entry.git_id or str(entry.blob)[:40]}
            if entry.sha256:
                facts |= {"lfs_sha256": entry.sha256, "lfs_size": entry.size}
            text += msgspec.json.encode({entry.path: facts})[1:-1] + b","
        if text.endswith(b","):
            text.pop()
        text += b"}}"
        self._nodes.store_text(node_id, text)
        return len(text)

    def _absences(self, directory: Absences) -> dict[str, Node]:
        prefix = f"{directory.path}/" if directory.path else ""
        children: dict[str, Node] = {}
        for path in self._snapshot(directory.snapshot).absent:
            if path.startswith(prefix):
                name, slash, _ = path.removeprefix(prefix).partition("/")
                below = Absences(directory.view, directory.snapshot, prefix + name)
                children[name] = below if slash else Text("")
        return children

    def readlink(self, node_id: int) -> str:
        if isinstance(node := self.node(node_id), Link):
            return node.target
        raise Refused(errno.ESTALE)

    def readdir(self, node_id: int, after: int) -> list[Listed]:
        """A page of a listing. A position stays valid for good, so no handle is needed."""
        directory = self.node(node_id)
        if isinstance(directory, Folder):
            serial = self._snapshot(directory.snapshot).serial
            entries = self._index.page(serial, directory.path, max(after - _DOTS, 0), _PAGE)
            page = [(e.position + _DOTS, e.name, _node_for(directory, e)) for e in entries]
        else:
            names = self._listing(node_id, directory, restart=after == 0)
            start = bisect_right(names, after, key=lambda item: item[0])
            page = names[start : start + _PAGE]
        seconds = 0 if isinstance(directory, Listing) and not is_fixed(directory.path) else FOREVER

        def describe() -> list[Listed]:
            return [
                Listed(name, self._entry(node_id, name, n, seconds), at) for at, name, n in page
            ]

        itself = self._attributes(node_id, directory)
        dots = [Listed(".", itself, 1), Listed("..", itself, _DOTS)]
        return dots[after:] + self._state.atomically(describe)

    def _listing(self, node_id: int, directory: Node, restart: bool) -> list[tuple[int, str, Node]]:
        with self._lock:
            names = None if restart else self._listings.get(node_id)
        if names is None:
            if isinstance(directory, Absences):
                children = iter(self._absences(directory).items())
            elif isinstance(directory, Listing):
                children = iter(self._views.children(directory.path))
            else:
                raise Refused(errno.ESTALE)
            names = sorted((_position(name), name, node) for name, node in children)
            with self._lock:
                self._listings[node_id] = names
        return names


def _node_for(directory: Folder, entry: Entry) -> Node:
    if entry.blob is None:
        return Folder(directory.view, directory.snapshot, entry.path)
    return File(entry.spec, bool(entry.executable))


def _position(name: str) -> int:
    """From the name, so that a listing that changes midway neither skips nor repeats one."""
    return int.from_bytes(blake3(name.encode()).digest(7)) + _DOTS + 1
