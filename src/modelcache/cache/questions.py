"""Questions to a source, asked in the background so that no thread is held by a stalled one.

Whoever needs an answer that has not come gets `Pending`, waits on it in its own way (an event
loop can wait on thousands), and then starts again from the top.
"""

import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from cachetools import LRUCache

from modelcache.errors import ModelcacheError, Unavailable
from modelcache.threads import Pool

T = TypeVar("T")

RECHECK_SECONDS = 0.25
# With the kernel's 1 s, this lets a new ref resolve within 2 s.
MISS_SECONDS = 0.5


class Pending(Exception):
    def __init__(self, future: "Future[Any]") -> None:
        self.future = future


def blocking(ask: Callable[[], T], timeout: float) -> T:
    """Wait in this thread for a call that may raise `Pending`."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            return ask()
        except Pending as pending:
            if time.monotonic() > deadline:
                raise Unavailable(f"no source answered within {timeout:g} s") from None
            wait([pending.future], RECHECK_SECONDS)


class Question:
    def __init__(self) -> None:
        self.future: Future[None] = Future()
        self.value: Any = None
        self.error: ModelcacheError | None = None
        self.progress_at = time.monotonic()
        self.expires = float("inf")

    def progressed(self) -> None:
        self.progress_at = time.monotonic()

    @property
    def answered(self) -> bool:
        return self.future.done() and self.error is None

    def result(self) -> Any:
        if not self.future.done():
            raise Pending(self.future)
        if self.error:
            raise self.error.bare()
        return self.value


class Questions:
    """Asks each question once at a time, and remembers answers for a while."""

    def __init__(self, name: str, threads: int, memory: int) -> None:
        self._pool = Pool(name, threads)
        self._lock = threading.Lock()
        self._open: dict[Hashable, Question] = {}
        self._answered: LRUCache[Hashable, Question] = LRUCache(
            memory, lambda question: min(2048 + _weight(question.value), memory // 2)
        )
        self._progress_at = 0.0

    def silence(self) -> float:
        """Seconds for which questions have been open and none has moved."""
        with self._lock:
            if not self._open:
                return 0
            oldest = next(iter(self._open.values()))
            return time.monotonic() - max(self._progress_at, oldest.progress_at)

    def forget(self, key: Hashable) -> None:
        with self._lock:
            self._answered.pop(key, None)

    def ask(self, key: Hashable, find: Callable[[Question], object], keep: float) -> Question:
        """A true answer is kept for `keep` seconds; a false one or a failure, only briefly."""
        with self._lock:
            question = self._open.get(key) or self._answered.get(key)
            if question is None or question.expires < time.monotonic():
                question = self._open[key] = Question()
                self._pool.submit(self._answer, key, question, find, keep)
            return question

    def _answer(
        self, key: Hashable, question: Question, find: Callable[[Question], object], keep: float
    ) -> None:
        try:
            question.value = find(question)
            self._progress_at = time.monotonic()
        except ModelcacheError as error:
            question.error = error.bare()
        except Exception as bug:
            question.error = Unavailable(repr(bug))
            raise
        finally:
            question.expires = time.monotonic() + (keep if question.value else MISS_SECONDS)
            with self._lock:
                self._answered[key] = self._open.pop(key)
            question.future.set_result(None)

    def close(self) -> None:
        self._pool.close()


def _weight(value: object) -> int:
    return sum(len(item) + 64 for item in value) if isinstance(value, list) else 0
