"""The tree's operations in pyfuse3's terms."""

import errno
import logging
import os
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

import pyfuse3
import trio

from modelcache.cache.node import Node
from modelcache.cache.questions import RECHECK_SECONDS, Pending
from modelcache.errors import ModelcacheError
from modelcache.fs.tree import FOREVER, Attributes, Refused, Tree
from modelcache.snapshot.manifest import MAX_NAME_BYTES

log = logging.getLogger(__name__)

T = TypeVar("T")

_BLOCK = 4096
# What programs that ask take as their buffer size. Larger would make a header peek fetch more.
_PREFERRED_IO = 128 << 10


class Operations(pyfuse3.Operations):
    supports_dot_lookup = False

    def __init__(self, tree: Tree, cache: Node, before_reply: Callable[[], None]) -> None:
        super().__init__()
        self._tree = tree
        self._cache = cache
        self._before_reply = before_reply
        self._threads = trio.CapacityLimiter(4)
        self._answers: dict[Future[Any], trio.Event] = {}

    async def _ask(self, question: Callable[..., T], *arguments: Any) -> T:
        """Run off the event loop, and wait for sources on it. Any fault is EIO, never ENOENT."""
        began = time.monotonic()
        try:
            with trio.fail_after(self._cache.settings.read_timeout):
                while True:
                    try:
                        return await trio.to_thread.run_sync(
                            self._answer, question, *arguments, limiter=self._threads
                        )
                    except Pending as pending:
                        answered = self._event_for(pending.future)
                    # Ever more seldom, or a crowd of stalled lookups would keep the threads busy.
                    with trio.move_on_after(max(RECHECK_SECONDS, (time.monotonic() - began) / 3)):
                        await answered.wait()
        except Refused as refusal:
            raise pyfuse3.FUSEError(refusal.code) from None
        except (ModelcacheError, trio.TooSlowError) as error:
            reason = str(error) or "no source answered in time"
            log.error("%s%r failed: %s", question.__name__, arguments[1:], reason)
            raise pyfuse3.FUSEError(errno.EIO) from None
        except Exception:  # it would end pyfuse3's loop
            log.exception("%s%r failed", question.__name__, arguments)
            raise pyfuse3.FUSEError(errno.EIO) from None
        finally:
            self._before_reply()

    def _answer(self, question: Callable[..., T], *arguments: Any) -> T:
        """A database that was replaced midway has no rows, which must not pass for absence."""
        while True:
            losses, answer = self._cache.state.losses, question(*arguments)
            if losses == self._cache.state.losses:
                return answer

    def _event_for(self, future: Future[Any]) -> trio.Event:
        """One for all who wait, since a future keeps every callback until it is done."""
        if future not in self._answers:
            self._answers[future], token = trio.Event(), trio.lowlevel.current_trio_token()

            def wake(_: object) -> None:
                with suppress(trio.RunFinishedError):
                    token.run_sync_soon(lambda: self._answers.pop(future).set())

            future.add_done_callback(wake)
        return self._answers[future]

    async def lookup(self, parent_inode: int, name: bytes, ctx: Any) -> pyfuse3.EntryAttributes:
        try:
            text = name.decode()
        except UnicodeDecodeError:  # no manifest holds such a name
            self._before_reply()
            return _convert(Attributes(0, FOREVER))
        return _convert(await self._ask(self._tree.lookup, parent_inode, text))

    async def getattr(self, inode: int, ctx: Any) -> pyfuse3.EntryAttributes:
        return _convert(await self._ask(self._tree.getattr, inode))

    async def readlink(self, inode: int, ctx: Any) -> bytes:
        return os.fsencode(await self._ask(self._tree.readlink, inode))

    async def readdir(self, fh: int, start_id: int, token: pyfuse3.ReaddirToken) -> None:
        for name, attributes, position in await self._ask(self._tree.readdir, fh, start_id):
            if not pyfuse3.readdir_reply(token, name.encode(), _convert(attributes), position):
                break

    async def statfs(self, ctx: Any) -> pyfuse3.StatvfsData:
        cas, answer = self._cache.cas, pyfuse3.StatvfsData()
        answer.f_bsize = answer.f_frsize = _BLOCK
        answer.f_namemax = MAX_NAME_BYTES
        answer.f_blocks = cas.limit // _BLOCK
        free = max(cas.limit - await self._ask(cas.ledger.used_bytes), 0)
        answer.f_bfree = answer.f_bavail = free // _BLOCK
        return answer


def _convert(attributes: Attributes) -> pyfuse3.EntryAttributes:
    entry = pyfuse3.EntryAttributes()
    entry.st_ino = pyfuse3.InodeT(attributes.node_id)
    entry.st_mode = pyfuse3.ModeT(attributes.mode)
    entry.st_size = attributes.size
    entry.st_blksize = _PREFERRED_IO
    entry.st_blocks = -(-attributes.size // 512)
    entry.st_nlink = 1
    entry.st_atime_ns = entry.st_mtime_ns = entry.st_ctime_ns = attributes.modified_ns
    entry.entry_timeout = attributes.entry_seconds
    entry.attr_timeout = attributes.seconds
    return entry
