"""What refs and commits exist, and which snapshot each one names.

The origin is the authority. The node's copy, and then a volume's, serves only while the origin
fails or is silent, so cached models load in an outage and a stale volume cannot redirect a model.
With trusted keys, a name is checked wherever it came from.
"""

import functools
import time
from collections.abc import Awaitable, Callable, Collection, Hashable, Iterable
from contextlib import suppress
from typing import Any

import trio

from modelcache.catalog.copies import Copies
from modelcache.catalog.questions import MISS_SECONDS, Question, Questions
from modelcache.catalog.snapshots import Snapshots
from modelcache.errors import Invalid, ListingNotPermitted, ModelcacheError, NotFound, Unavailable
from modelcache.snapshot import layout
from modelcache.snapshot.refs import MAX_POINTER_BYTES, decode_pointer
from modelcache.snapshot.signatures import Trust
from modelcache.sources import Store
from modelcache.sources.registry import Registry
from modelcache.tasks import Threads

Listing = Callable[[Store], Iterable[str]]

# How long the origin may be silent before a copy is used. The first answer also loads botocore.
_PATIENCE_SECONDS, _FIRST_PATIENCE_SECONDS = 2, 5
# A known fault may be old news, so the origin still gets a moment to answer.
_MOMENT_SECONDS = 0.2
_STALE_NOTICE_SECONDS = 60
_THREADS = 16


class Names:
    def __init__(
        self,
        nursery: trio.Nursery,
        registry: Registry,
        copies: Copies,
        snapshots: Snapshots,
        trust: Trust | None,
        refresh: float,
        memory: int,
    ) -> None:
        self._registry = registry
        self._copies = copies
        self._snapshots = snapshots
        self.trust = trust
        self.keep_seconds = refresh / 3
        """How long we, and then the kernel, may each believe a name."""
        self._origin = Questions(nursery, _THREADS, memory * 3 // 4)
        self._volumes = Questions(nursery, 2, memory // 4)
        self._disk = Threads(2)
        self._patience: float = _FIRST_PATIENCE_SECONDS
        self._stale_until = 0.0

    @property
    def serving_stale(self) -> bool:
        """Whether the latest name came from a copy, because the origin failed."""
        return time.monotonic() < self._stale_until

    async def snapshot_at(self, key: str, fresh: bool = False) -> str | None:
        """The snapshot that a ref's or a commit's key names."""
        if not fresh and await self._is_surely_absent(key, key):
            return None
        find, copy = functools.partial(self._read, key), functools.partial(self._copy_of, key)
        return await self._ask(key, find, copy, 0 if fresh else self.keep_seconds)

    def ask_ahead(self, key: str) -> None:
        """Start on a question that is sure to follow."""
        self._ask_origin(key, functools.partial(self._read, key), self.keep_seconds)

    def check(self, key: str, data: bytes, location: str = "") -> tuple[str, int]:
        """The snapshot and the sequence in a name's object, if this node accepts it."""
        if self.trust is None:
            return decode_pointer(f"{location}/{key}" if location else key, data), 0
        return self.trust.check(key, data, self._copies.sequence_of(key), time.time())

    def _read(self, key: str, store: Store, is_origin: bool) -> str | None:
        try:
            data, (snapshot, sequence) = store.read_sound(
                key, MAX_POINTER_BYTES, lambda data: (data, self.check(key, data, store.location))
            )
        except NotFound:
            if is_origin:
                self._registry.ref_origin().confirm_absence()
                self._copies.forget(key)
            return None
        if is_origin or sequence:
            self._copies.keep(key, data, snapshot, sequence)
        return snapshot

    async def _copy_of(self, key: str) -> str | None:
        if data := await self._disk.run(self._copies.data_of, key):
            return (await self._disk.run(self.check, key, data))[0]
        if not key.startswith(layout.COMMITS):
            return None
        # A model that was cached through its ref alone also loads by its commit in an outage.
        repo, _, commit = key.removeprefix(layout.COMMITS).rpartition("/")
        for ref in await self._disk.run(self._copies.under, f"{layout.REFS}{repo}/"):
            with suppress(Invalid):
                index = await self._snapshots.get(await self._copy_of(ref) or "", local_only=True)
                if index and index.commit == commit:
                    return index.id
        return None

    async def exists(self, prefix: str) -> bool:
        """Whether any key lies under a prefix. Keys that may not list are told that some does."""
        parent, _, name = prefix[:-1].rpartition("/")
        if name in self.recently_listed(("children", f"{parent}/")):
            return True
        if await self._is_surely_absent(prefix[:-1], ("exists", prefix)):
            return False
        find = functools.partial(self._has_any, prefix)
        return await self._ask(("exists", prefix), find, self._has_copy(prefix), self.keep_seconds)

    async def has_existed(self, prefix: str) -> bool:
        """Like `exists`, but what was there last time is not waited for, to save a round trip."""
        if not await self._has_copy(prefix)():
            return await self.exists(prefix)
        key, find = ("exists", prefix), functools.partial(self._has_any, prefix)
        question = self._ask_origin(key, find, self.keep_seconds)
        return question.value if question.is_answered else True

    def _has_copy(self, prefix: str) -> Callable[[], Awaitable[bool]]:
        return lambda: self._disk.run(lambda: bool(self._copies.under(prefix, limit=1)))

    def _has_any(self, prefix: str, store: Store, is_origin: bool) -> bool:
        try:
            found = store.has_any(prefix)
        except ListingNotPermitted:
            return True
        if is_origin and not found:
            self._registry.ref_origin().confirm_absence()
            self._copies.forget_under(prefix)
        return found

    async def _is_surely_absent(self, path: str, key: Hashable) -> bool:
        """A crowd of missing names would fill the queue, where one listing answers them all."""
        if not self._origin.is_crowded or self._origin.recent(key, self.keep_seconds):
            return False
        root, kind, *names = path.split("/")
        prefix = f"{root}/{kind}/"
        for name in names:
            collect = functools.partial(self._collect, ("children", prefix), _children_of(prefix))
            listing = self._ask_origin(("children", prefix), collect, MISS_SECONDS)
            if not await self._answers_in_time(listing):
                return False
            if name not in listing.value:
                return True
            prefix += f"{name}/"
        return False

    async def children(self, prefix: str) -> Collection[str]:
        """The names one level under a prefix."""

        def copies() -> set[str]:
            return {key[len(prefix) :].partition("/")[0] for key in self._copies.under(prefix)}

        return await self.listing(("children", prefix), _children_of(prefix), copies)

    async def listing(
        self, key: Hashable, find: Listing, copies: Callable[[], Collection[str]]
    ) -> Collection[str]:
        collect = functools.partial(self._collect, key, find)
        return await self._ask(key, collect, lambda: self._disk.run(copies), MISS_SECONDS)

    def _collect(
        self, key: Hashable, find: Listing, store: Store, is_origin: bool
    ) -> Collection[str]:
        names = set()
        for name in find(store):
            names.add(name)
            if is_origin:  # a long listing must not pass for a silent origin
                self._origin.progressed(key)
        if is_origin and not names:
            self._registry.ref_origin().confirm_absence()
        return names

    def recently_listed(self, key: Hashable) -> Collection[str]:
        """Whoever lists a directory often goes on to look at every name in it."""
        question = self._origin.recent(key, self.keep_seconds)
        return question.value if question and question.is_answered else ()

    def _ask_origin[T](
        self, key: Hashable, find: Callable[[Store, bool], T], max_age: float
    ) -> Question[T]:
        def ask() -> T:
            found = self._registry.ref_origin().ask(lambda store: find(store, True))
            self._patience, self._stale_until = _PATIENCE_SECONDS, 0
            return found

        return self._origin.ask(key, ask, max_age)

    async def _ask[T](
        self,
        key: Hashable,
        find: Callable[[Store, bool], T],
        copy: Callable[[], Awaitable[T]],
        max_age: float,
    ) -> T:
        def ask_volumes() -> T | None:
            for volume in self._registry.active("volume"):
                with suppress(ModelcacheError):
                    if found := volume.ask(lambda store: find(store, False)):
                        return found
            return None

        origin = self._ask_origin(key, find, max_age)
        if await self._answers_in_time(origin) or isinstance(origin.error, Invalid):
            return await origin.answer()
        found = await copy() or await self._volumes.ask(key, ask_volumes, max_age).answer()
        if origin.is_answered or not found:
            return await origin.answer()
        self._stale_until = time.monotonic() + _STALE_NOTICE_SECONDS
        return found

    async def _answers_in_time(self, question: Question[Any]) -> bool:
        """Wait for the origin for as long as it seems to be working."""
        while not question.ended.is_set():
            patience = self._patience
            with suppress(Unavailable):
                patience = (
                    _MOMENT_SECONDS if self._registry.ref_origin().known_problem else patience
                )
            waited = time.monotonic() - question.progress_at
            if (left := patience - self._origin.silence()) <= 0 or waited > 2 * self._patience:
                return False
            with trio.move_on_after(min(left, max(_MOMENT_SECONDS, waited))):
                await question.ended.wait()
        return question.is_answered


def _children_of(prefix: str) -> Listing:
    return lambda store: (name.rstrip("/") for name in store.children(prefix))
