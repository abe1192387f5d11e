"""A limit on how many threads are in a filesystem at once, with a fair queue for the rest.

A plain semaphore lets a thread that has just left go straight back in. A prefetch would then keep
every lane, and a reader would wait until the whole blob had been copied.
"""

import threading
from collections import deque
from collections.abc import Callable

_RECHECK_SECONDS = 0.1


class Lanes:
    def __init__(self, count: int) -> None:
        self._free = count
        self._lock = threading.Lock()
        self._urgent: deque[threading.Event] = deque()
        self._patient: deque[threading.Event] = deque()

    def enter(self, urgent: bool, give_up: Callable[[], bool]) -> bool:
        """False if `give_up` came true first."""
        with self._lock:
            if self._free:
                self._free -= 1
                return True
            queue = self._urgent if urgent else self._patient
            queue.append(turn := threading.Event())
        while not (turn.wait(_RECHECK_SECONDS) or give_up()):
            pass
        with self._lock:
            if not turn.is_set():
                queue.remove(turn)
            return turn.is_set()

    def leave(self) -> None:
        with self._lock:
            if queue := self._urgent or self._patient:
                queue.popleft().set()
            else:
                self._free += 1
