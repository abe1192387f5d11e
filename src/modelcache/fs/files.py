"""Open, read and release: through the worker, or by passthrough where a blob is trusted.

The kernel insists that all opens of a node use one mode, and one backing file. So open handles
are recorded on disk, where the next worker finds them and eviction sees them.
"""

import errno
import functools
import logging
import os
import threading
from collections.abc import Callable

from cachetools import LRUCache

from modelcache.cache.node import Node as CacheNode
from modelcache.cache.speculation import Place
from modelcache.errors import ModelcacheError, Unavailable
from modelcache.fs.nodes import File, Folder, HubTree, Nodes, Probe, Text, row_of
from modelcache.fs.relay import Request
from modelcache.fs.tree import PROBE_TEXT, Refused
from modelcache.keeper import abi
from modelcache.keeper.client import KeeperLink
from modelcache.snapshot import layout
from modelcache.snapshot.digests import BlobSpec
from modelcache.threads import Pool

log = logging.getLogger(__name__)

_CACHED = abi.OPEN_KEEP_CACHE | abi.OPEN_NO_FLUSH
_PASSED_THROUGH = abi.OPEN_PASSTHROUGH | abi.OPEN_NO_FLUSH
_NO_HANDLE = 0


class Files:
    def __init__(self, cache: CacheNode, nodes: Nodes, keeper: KeeperLink) -> None:
        self._cache = cache
        self._state = cache.state
        self._content = cache.content
        self._nodes = nodes
        self._keeper = keeper
        # One thread, so that a release is never overtaken by the open that follows it.
        self._opener = Pool("open", 1)
        self._notifier = Pool("invalidate", 1)
        self._lock = threading.Lock()
        self._places: LRUCache[int, Place] = LRUCache(1024)
        keeper.retain(self._state.column("SELECT DISTINCT backing FROM handles WHERE backing"))
        self.no_passthrough = self._probe_passthrough()
        """Why every read goes through the worker, if it does."""
        cache.content.checker.on_trusted = lambda spec: self._opener.submit(self._trusted, spec)

    def _probe_passthrough(self) -> str | None:
        if self._cache.settings.no_passthrough:
            return "it is turned off by --no-passthrough"
        if not self._keeper.session.passthrough:
            return "this kernel lacks it; it needs Linux 6.9 with CONFIG_FUSE_PASSTHROUGH"
        try:
            with open(os.path.join(self._cache.cas.root, layout.MARKER), "rb") as sample:
                self._keeper.release(self._keeper.register(sample.fileno()))
        except OSError:
            return None  # the disk has a fault of its own, and each open will try again
        except Unavailable as error:
            return str(error) if self._keeper.keeper_pid else None
        return None

    def open(self, request: Request) -> None:
        self._opener.submit(_answering, self._open, request)

    def read(self, request: Request, offset: int, length: int) -> None:
        self._content.readers.submit(_answering, self._read, request, offset, length)

    def release(self, request: Request, handle: int) -> None:
        if handle == _NO_HANDLE:
            request.reply()
        else:
            self._opener.submit(_answering, self._release, request, handle)

    def _open(self, request: Request) -> None:
        node = self._nodes.get(request.node)
        if isinstance(node, File) and node.spec.size:
            # A request that is sent again keeps its unique, so it is never counted twice.
            handle = request.unique & ~abi.RESENT
            self._content.opened(node.spec, self._place(request.node, refresh=True))
            backing, stamp = self._choose_backing(request.node, node.spec)
            self._state.run(
                "REPLACE INTO handles VALUES (?, ?, ?, ?, ?)",
                *(handle, request.node, node.spec.blob, backing, stamp),
            )
            flags = _PASSED_THROUGH if backing else _CACHED
            if not request.reply([abi.OPEN_OUT.pack(handle, flags, backing)]):
                self._forget(handle)
        elif isinstance(node, File | Text | HubTree | Probe):
            flags = abi.OPEN_DIRECT_IO | abi.OPEN_NO_FLUSH if isinstance(node, Probe) else _CACHED
            request.reply([abi.OPEN_OUT.pack(_NO_HANDLE, flags, 0)])
        else:
            raise Refused(errno.ESTALE)

    def _mode_of(self, node_id: int) -> tuple[int, str | None] | None:
        """The backing id (0 for cached) and its file's stamp, if the node is open."""
        query = "SELECT backing, stamp FROM handles WHERE node = ? LIMIT 1"
        mode: tuple[int, str | None] | None = self._state.row(query, node_id)
        return mode

    def _choose_backing(self, node_id: int, spec: BlobSpec) -> tuple[int, str | None]:
        # A blob of one chunk gains nothing: one read puts all of it in the page cache.
        if spec.table is None:
            return 0, None
        checker = self._content.checker
        trusted = None if self.no_passthrough else checker.trusted(spec)
        if not (trusted or self.no_passthrough) and self._content.blobs.get(spec).complete:
            checker.check_soon(spec)
        backing, stamp = self._mode_of(node_id) or (None, None)
        if backing:
            if trusted and trusted[1] == stamp:
                return backing, stamp
            # Its file is no longer trusted. On ESTALE the kernel looks the name up again.
            self._renew(node_id)
            raise Refused(errno.ESTALE)
        if trusted and backing == 0:
            self._renew(node_id)
        elif trusted:
            try:
                return self._keeper.register(trusted[0].fd), trusted[1]
            except Unavailable as error:
                log.info("serving blob %s without passthrough: %s", spec.blob, error)
        return 0, None

    def _trusted(self, spec: BlobSpec) -> None:
        """Later opens get passthrough, even while an earlier one keeps the file mapped."""
        for executable in (False, True) if not self.no_passthrough else ():
            node_id = self._nodes.find(File(spec, executable))
            if node_id and self._mode_of(node_id) == (0, None):
                self._renew(node_id)

    def _renew(self, node_id: int) -> None:
        self._nodes.renew(node_id)
        self._notifier.submit(self._invalidate_names, node_id)

    def _invalidate_names(self, node_id: int) -> None:
        for parent, name in self._nodes.links(node_id):
            abi.invalidate_entry(self._keeper.device, parent, name.encode())

    def _release(self, request: Request, handle: int) -> None:
        self._forget(handle)
        request.reply()

    def _forget(self, handle: int) -> None:
        closed = self._state.row("DELETE FROM handles WHERE id = ? RETURNING node, backing", handle)
        if closed and closed[1] and not self._mode_of(closed[0]):
            self._keeper.release(closed[1])

    def _place(self, node_id: int, refresh: bool = False) -> Place:
        row = row_of(node_id)
        with self._lock:
            place = None if refresh else self._places.get(row)
        if place is None:
            place = Place("", "")
            for parent, name in self._nodes.links(node_id, limit=1):
                if isinstance(folder := self._nodes.get(parent), Folder):
                    place = Place(folder.snapshot, os.path.join(folder.path, name))
            with self._lock:
                self._places[row] = place
        return place

    def _read(self, request: Request, offset: int, length: int) -> None:
        match self._nodes.get(request.node):
            case File(spec):
                answer = functools.partial(_reply_with_content, request)
                self._content.read(spec, offset, length, self._place(request.node), answer)
            case Text(content):
                request.reply([content.encode()[offset : offset + length]])
            case HubTree():
                request.reply([self._nodes.read_text(request.node, offset, length)])
            case Probe():
                request.reply([PROBE_TEXT[offset : offset + length]])
            case _:
                raise Refused(errno.ESTALE)


def _reply_with_content(request: Request, result: list[memoryview] | ModelcacheError) -> None:
    if isinstance(result, list):
        request.reply(result)
    else:
        request.reply(error=errno.EIO)


def _answering(work: Callable[..., None], request: Request, *arguments: int) -> None:
    """Whatever goes wrong, the reader gets an answer."""
    try:
        work(request, *arguments)
    except Refused as refusal:
        request.reply(error=refusal.code)
    except Exception:
        request.reply(error=errno.EIO)
        raise
