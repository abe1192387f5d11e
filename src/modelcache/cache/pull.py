"""A snapshot as plain files, through the same CAS and sources, with no FUSE and no daemon."""

import errno
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import msgspec

from modelcache.cache.delivery import Delivery
from modelcache.cache.index import Snapshot
from modelcache.cache.node import Node
from modelcache.cache.staging import is_vacant, put_in_place, staging, sweep
from modelcache.errors import Conflict, Invalid, NoRoom
from modelcache.locks import try_lock
from modelcache.settings import Settings, format_size, normalise_location
from modelcache.snapshot import layout
from modelcache.snapshot.refs import parse_target
from modelcache.sources.direct_io import DirectFile, sync_directory
from modelcache.threads import repeat

Progress = Callable[[int, int], None]

# Short, since a pull that is killed cannot let go.
_HOLD_SECONDS = 15
_POLL_SECONDS = 0.1


class Pulled(msgspec.Struct, frozen=True):
    ref: str
    snapshot: str
    path: str
    files: int
    bytes: int
    cloned_bytes: int
    """Shared with the CAS by reflink, so they take no more disk."""
    network_bytes: int
    volume_bytes: int
    corrupt_chunks: int


def pull(
    settings: Settings, ref: str, to: str | os.PathLike[str], progress: Progress | None = None
) -> Pulled:
    """`to` must be absent or empty, or else hold exactly this snapshot already."""
    target, show = parse_target(ref), progress or (lambda done, total: None)
    directory = _destination(settings, to)
    is_vacant(directory)
    with closing(Node(settings)) as node:
        snapshot = node.resolve(target)
        query = "SELECT count(blob), total(size) FROM entries WHERE snapshot = ?"
        files, size = map(int, node.state.row(query, snapshot.serial))
        job = _Pull(node, snapshot, str(target), size, show)
        if not (is_vacant(directory) and job.build(directory)):
            sweep(directory.parent)
            job.require_same(directory, files)
        node.content.write_through.drain(settings.read_timeout)
        counts = node.statistics
        return Pulled(
            *(str(target), snapshot.id, str(directory), files, size, job.cloned_bytes),
            *(counts.network_bytes, counts.volume_bytes, counts.corrupt_chunks),
        )


def _destination(settings: Settings, to: str | os.PathLike[str]) -> Path:
    if "://" in (location := normalise_location(to)):
        raise Invalid(f"{location} is not a directory; give one to --to")
    directory = Path(os.path.realpath(location))
    for own in (Path(settings.cache_dir).resolve(), settings.state_path.resolve()):
        if directory.is_relative_to(own) or own.is_relative_to(directory):
            raise Invalid(f"{directory} overlaps the cache in {own}; give another --to")
    return directory


class _Pull:
    def __init__(self, node: Node, snapshot: Snapshot, name: str, size: int, show: Progress):
        self._node = node
        self._snapshot = snapshot
        self._name = name
        self._size = size
        self._show = show
        self._done = 0
        self.cloned_bytes = 0

    def _advance(self, length: int) -> None:
        self._done += length
        self._show(self._done, self._size)

    def build(self, directory: Path) -> bool:
        """False if another pull got there first."""
        with staging(directory) as tree:
            if not is_vacant(directory):
                return False
            self._node.reconcile_if_due()
            free = shutil.disk_usage(tree).free
            try:
                with self._turn(), self._holding() as held:
                    self._deliver(tree, held)
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                    raise
                raise NoRoom(
                    f"{self._name} needs {format_size(self._size)}, and {directory.parent} has "
                    f"{format_size(free)} free; make room there, or give another --to"
                ) from None
            put_in_place(tree, directory)
            with suppress(OSError):
                sync_directory(directory.parent)
        return True

    def _deliver(self, tree: Path, held: bool) -> None:
        node, snapshot = self._node, self._snapshot
        delivery = Delivery(node, snapshot, tree, self._advance)
        clone = held and delivery.can_clone(os.path.join(node.cas.root, layout.MARKER))
        if clone:
            with suppress(NoRoom), self._showing_the_fill():
                specs = (entry.spec for entry in node.index.files(snapshot.serial))
                node.content.fill(specs, snapshot.id)
        delivery.run(clone, fits=held)
        self.cloned_bytes = delivery.cloned_bytes
        # What the CAS kept gets its whole check, and with it its name and its write-through.
        specs = (entry.spec for entry in node.index.files(snapshot.serial) if entry.size)
        with suppress(NoRoom):
            kept = (spec for spec in specs if held or node.content.blobs.get(spec).all_stored)
            node.content.fill(kept, snapshot.id)

    @contextmanager
    def _showing_the_fill(self) -> Iterator[None]:
        ended = threading.Event()
        repeat("progress", 1, lambda: self._show(*self._node.usage(self._snapshot.id)[:2]), ended)
        try:
            yield
        finally:
            ended.set()

    @contextmanager
    def _holding(self) -> Iterator[bool]:
        """Keep others on this CAS from evicting the snapshot, if it fits there."""
        pins, ended, renewing = self._node.pins, threading.Event(), threading.Lock()
        try:
            hold = self._node.hold(self._snapshot, self._name, _HOLD_SECONDS)
        except NoRoom:
            hold = None
        if hold is None:
            yield False
            return

        def renew() -> None:
            with renewing, suppress(NoRoom):
                if not ended.is_set():
                    pins.add(hold._replace(expires=time.time() + _HOLD_SECONDS))

        repeat("hold", _HOLD_SECONDS / 3, renew, ended)
        try:
            yield True
        finally:
            with renewing:
                ended.set()
                pins.remove(hold.target, hold.owner)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """Wait while another pull fetches this snapshot. That saves bytes, and is not needed."""
        path = self._node.settings.state_path / f"pull-{self._snapshot.id}.lock"
        with ExitStack() as stack:
            with suppress(OSError):
                lock = stack.enter_context(path.open("ab"))
                if self._wait_for(lock.fileno()):
                    stack.callback(_unlink, path)
            yield

    def _wait_for(self, lock: int) -> bool:
        """False if there is no more point: all is local, or the holder is getting nowhere."""
        seen, deadline = -1, 0.0
        while not try_lock(lock):
            local, total, complete = self._node.usage(self._snapshot.id)
            if local != seen:
                seen, deadline = local, time.monotonic() + self._node.settings.read_timeout
                self._show(local, total)
            if complete or time.monotonic() > deadline:
                return False
            time.sleep(_POLL_SECONDS)
        return True

    def require_same(self, directory: Path, files: int) -> None:
        """A pull may be repeated, but it never overwrites anything."""

        def refusal(reason: str) -> Conflict:
            return Conflict(
                f"{directory} is not empty, and is not {self._name} ({reason}); "
                "remove it, or give another --to"
            )

        for entry in self._node.index.files(self._snapshot.serial):
            path = directory / entry.path
            if not path.is_file():
                raise refusal(f"it lacks {entry.path!r}")
            digest_of = self._node.content.blobs.digest_of
            if path.stat().st_size != entry.size or digest_of(DirectFile(path)) != entry.blob:
                raise refusal(f"{entry.path!r} differs")
            self._advance(entry.size)
        if sum(len(names) for _, _, names in os.walk(directory)) != files:
            raise refusal("it has other files too")


def _unlink(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
