"""Takes work that needs time, such as hashing and writing a chunk, off the network's thread.

Two helpers do most of it. Every further thread that is awake takes the GIL from the network more
often, and slows it. But two cannot fill a slow disk, so when they fall behind, the threads that
made the requests do their own.
"""

import threading
from collections import deque
from collections.abc import Callable
from queue import Empty, SimpleQueue

from modelcache.threads import Pool
from modelcache.tiers import HANDED_OVER_CHUNKS

_HELPERS = 2
_PATIENCE_SECONDS = 0.004


class Helpers:
    def __init__(self) -> None:
        self.pool = Pool("receive-chunks", _HELPERS)
        self.room: SimpleQueue[None] = SimpleQueue()
        """A semaphore, at a tenth of the cost of `threading`'s."""
        for _ in range(HANDED_OVER_CHUNKS):
            self.room.put(None)
        self.untaken: set[Handover] = set()

    def wait_for_room(self) -> None:
        try:
            self.room.get(timeout=_PATIENCE_SECONDS)
        except Empty:
            self.call_owners()
            self.room.get()

    def call_owners(self) -> None:
        for handover in self.untaken.copy():
            handover.inbox.put(True)


class Handover:
    """One request's work, which is done in order, and not at all after a part of it has raised."""

    def __init__(self, helpers: Helpers) -> None:
        self.inbox: SimpleQueue[bool] = SimpleQueue()
        """Wakes the owner: true for work, and false when no more will come."""
        self.raised: BaseException | None = None
        self._helpers = helpers
        self._jobs: deque[tuple[Callable[[], None], bool]] = deque()
        self._working = threading.Lock()

    def add(self, work: Callable[[], None], more_follows: bool) -> None:
        """If too much waits already, the network does too."""
        if more_follows:
            self._helpers.wait_for_room()
        self._jobs.append((work, more_follows))
        if more_follows:
            self._helpers.untaken.add(self)
            self._helpers.pool.submit(self._work, False)
        else:  # the owner is about to wake anyway, and small files then sync side by side
            self.inbox.put(True)

    def attend(self) -> None:
        """Called by the owner. Returns once the request has ended and its work is done."""
        more = True
        while more:
            try:
                more = self.inbox.get()
                self._work(wait=True)
            except BaseException as error:  # an interrupt must not leave room taken
                self.raised = self.raised or error
        with self._working:
            self._helpers.untaken.discard(self)

    def _work(self, wait: bool) -> None:
        # Looked at again after the lock is let go, since whoever found it held has left.
        while self._jobs and self._working.acquire(wait):
            try:
                self._helpers.untaken.discard(self)
                if self._jobs:
                    self._run(*self._jobs.popleft())
            finally:
                self._working.release()

    def _run(self, work: Callable[[], None], holds_room: bool) -> None:
        try:
            if self.raised is None:
                work()
        except BaseException as error:
            self.raised = error
        finally:
            if holds_room:
                self._helpers.room.put(None)
