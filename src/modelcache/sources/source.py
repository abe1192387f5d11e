"""A store in use by a node: its health, and the work that is in flight on it."""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import Literal, TypeVar

from modelcache.errors import Invalid, ModelcacheError, NotFound, Unavailable
from modelcache.host import mount_at
from modelcache.sources import DirectoryStore, Store
from modelcache.sources.lanes import Lanes
from modelcache.threads import fulfil, spawn

log = logging.getLogger(__name__)

T = TypeVar("T")

Kind = Literal["origin", "volume", "private"]
State = Literal["active", "draining", "disabled"]

# A read of a directory cannot be cancelled, so one that takes this long takes it out of use.
HUNG_SECONDS = 3
_SILENT_SECONDS = 5


class Operation:
    def __init__(self, watched: bool) -> None:
        self.watched = watched
        self.progress_at = time.monotonic()

    def progressed(self) -> None:
        self.progress_at = time.monotonic()


class Source:
    def __init__(self, id: int, kind: Kind, store: Store, connections: int) -> None:
        self.id = id
        self.kind = kind
        self.store = store
        self.can_hang = isinstance(store, DirectoryStore)
        self.draining = False
        self.detached = threading.Event()
        self.checked = threading.Event()
        self.refusal: str | None = "not checked yet" if kind == "volume" else None
        """Why the source must not be used at all."""
        self.fault: str | None = None
        """What went wrong the last time that it was asked, if anything did."""
        self._answered_at = 0.0
        self._operations: set[Operation] = set()
        # Bounds the threads, and so the buffers, that a hung filesystem can swallow.
        self._lanes = Lanes(connections // 4)
        self._max_in_an_outage = connections * 3 // 4

    @property
    def state(self) -> State:
        return "draining" if self.draining else "disabled" if self.refusal else "active"

    @property
    def busy(self) -> bool:
        return bool(self._operations)

    @property
    def hung(self) -> bool:
        since = time.monotonic() - HUNG_SECONDS
        return any(op.watched and op.progress_at < since for op in self._operations.copy())

    @property
    def known_problem(self) -> str | None:
        return self.refusal or ("it does not answer" if self.hung else self.fault)

    @property
    def problem(self) -> str | None:
        """Also tells of requests that stall or are being retried, and so have not failed yet."""
        since = time.monotonic() - _SILENT_SECONDS
        waiting = any(op.progress_at < since for op in self._operations.copy())
        return self.known_problem or ("it does not answer" if waiting and self._silent else None)

    @property
    def _silent(self) -> bool:
        return time.monotonic() - self._answered_at > _SILENT_SECONDS

    @contextmanager
    def _operation(self, watched: bool) -> Iterator[Operation]:
        self._operations.add(operation := Operation(watched))
        try:
            yield operation
        finally:
            self._operations.remove(operation)

    @contextmanager
    def writing(self) -> Iterator[None]:
        with self._operation(watched=False):
            self._require_active()
            # An unmounted volume's path is a directory on the node's own disk.
            if reason := self.unmounted():
                raise Unavailable(f"{self.store.location}: {reason}")
            yield

    @contextmanager
    def reading(self, urgent: bool = True) -> Iterator[Operation]:
        if (fault := self.fault) and self._is_swallowing_threads():
            raise Unavailable(fault)
        if self.can_hang and (self.hung or not self._lanes.enter(urgent, lambda: self.hung)):
            raise Unavailable(f"{self.store.location} does not answer")
        try:
            with self._noting_faults(watched=self.can_hang) as operation:
                yield operation
        finally:
            if self.can_hang:
                self._lanes.leave()

    def _is_swallowing_threads(self) -> bool:
        """A dead origin must leave some fetchers for what the volumes have."""
        return self._silent and len(self._operations) >= self._max_in_an_outage

    def ask(self, question: Callable[[Store], T]) -> T:
        """Read names or a manifest. An origin is waited for; a hung volume is left behind."""
        if self.kind != "volume":
            with self._noting_faults(watched=False):
                return question(self.store)
        answer: Future[T] = Future()

        def work() -> T:
            with self.reading():
                return question(self.store)

        spawn(f"ask-volume-{self.id}", lambda: fulfil(answer, work))
        while not wait([answer], 0.1).done:
            if self.hung:
                raise Unavailable(f"{self.store.location} does not answer")
        return answer.result()

    @contextmanager
    def _noting_faults(self, watched: bool) -> Iterator[Operation]:
        try:
            with self._operation(watched) as operation:
                self._require_active()
                try:
                    yield operation
                except NotFound:
                    self.confirm_absence()
                    self._note_fault(None)
                    raise
                self._note_fault(None)
        except Unavailable as error:
            self._note_fault(str(error))
            raise

    def _require_active(self) -> None:
        if self.state != "active":
            raise Unavailable(f"{self.store.location}: {self.refusal or 'it is being removed'}")

    def _note_fault(self, fault: str | None) -> None:
        if fault and not self.fault:
            log.warning("%s %s is failing: %s", self.kind, self.id, fault)
        self.fault = fault
        if not fault:
            self._answered_at = time.monotonic()

    def confirm_absence(self) -> None:
        """A directory origin that is not there looks just like an empty one."""
        if self.kind == "origin" and self.can_hang and self.store.read_marker() is None:
            raise Unavailable(
                f"{self.store.location} has no store.json; publish to it, or check --origin"
            )

    def unmounted(self) -> str | None:
        if self.kind == "volume" and not mount_at(os.path.realpath(self.store.location)):
            return "it is not a mount point"
        return None

    def check(self) -> None:
        """Look at the store itself, so that its state is known before a reader needs it."""
        try:
            with self._operation(watched=self.can_hang):
                refusal = self.unmounted()
                if not refusal and self.store.read_marker() is None:
                    self.confirm_absence()
            self._note_fault(None)
        except Invalid as error:
            refusal = str(error)
        except (ModelcacheError, OSError) as error:
            refusal = None
            self._note_fault(str(error))
        if refusal and refusal != self.refusal:
            log.warning("%s %s is disabled: %s", self.kind, self.store.location, refusal)
        elif self.refusal and not refusal:
            log.info("%s %s is in use", self.kind, self.store.location)
        self.refusal = refusal
        self.checked.set()
