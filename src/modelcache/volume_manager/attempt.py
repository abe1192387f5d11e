"""One try at preparing a job, which a disconnect or `job_finished` can cut short."""

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from modelcache.publish.job import Job
from modelcache.volume_manager.policy import Allowance, Policy

_CANCEL_CHECK_SECONDS = 0.1


class Attempt(Job):
    def __init__(self, job_uuid: str, policy: Policy) -> None:
        super().__init__()
        self.job_uuid = job_uuid
        self.policy = policy
        self.allowance = Allowance(policy)
        self._watching = threading.Lock()
        self._socket: socket.socket | None = None

    def cancel(self) -> None:
        super().cancel()
        with self._watching, suppress(OSError):
            if self._socket:
                self._socket.shutdown(socket.SHUT_RDWR)

    def watch(self, connection: socket.socket | None) -> None:
        """Have `cancel` wake the read that waits on this connection, and no longer the last."""
        with self._watching:
            if self._socket:
                self._socket.close()
            self._socket = connection.dup() if connection else None  # TLS takes the original


class Turns:
    """A lock for each name."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._taken: set[str] = set()

    def is_taken(self, name: str) -> bool:
        return name in self._taken

    @contextmanager
    def take(self, name: str, waiter: Job | None = None) -> Iterator[None]:
        """Raises `Cancelled` if the waiter is cancelled first."""
        with self._changed:
            while name in self._taken:
                if waiter:
                    waiter.advance()
                self._changed.wait(_CANCEL_CHECK_SECONDS)
            self._taken.add(name)
        try:
            yield
        finally:
            with self._changed:
                self._taken.remove(name)
                self._changed.notify_all()
