"""How many jobs to keep in flight on one source, and how long to make each.

An object store limits each connection, so more connections mean more speed until the link or
the CPU is full. From there on they only share it, and each job takes longer. The width therefore
grows until a job takes twice the best time seen, and shrinks beyond that.
"""

import math

from modelcache.snapshot.digests import CHUNK_SIZE

_MIN_WIDTH = 16
_START_WIDTH = 48
_MIN_JOB_CHUNKS, MAX_JOB_CHUNKS = 3, 32
# A reader may have to wait for the end of a job, so one lasts a few round trips and no more.
_ROUND_TRIPS_A_JOB = 4
_MIN_JOB_SECONDS = 0.1
_SMOOTHING = 0.1


class Pace:
    def __init__(self, max_width: int) -> None:
        self.max_width = max_width
        self._width = float(_START_WIDTH)
        self._latency = 0.04
        self._chunk_seconds = CHUNK_SIZE / 60e6
        self._best = math.inf

    @property
    def width(self) -> int:
        return min(int(self._width), self.max_width)

    @property
    def job_chunks(self) -> int:
        seconds = max(_ROUND_TRIPS_A_JOB * min(self._latency, self._best), _MIN_JOB_SECONDS)
        return max(_MIN_JOB_CHUNKS, min(int(seconds / self._chunk_seconds), MAX_JOB_CHUNKS))

    @property
    def wait_chunks(self) -> int:
        """How many chunks a connection could carry in the time that it waits for an answer."""
        return max(self.job_chunks // _ROUND_TRIPS_A_JOB, 1)

    @property
    def straggler_seconds(self) -> float:
        """How long a job may be silent before another races it."""
        return max(0.5, 5 * (self._latency + self._chunk_seconds))

    def observe(self, first_chunk_seconds: float, chunk_seconds: float) -> None:
        """Learn from a job: the time to its first chunk, and between its later ones."""
        chunk_seconds = max(chunk_seconds, 1e-4)
        latency = max(first_chunk_seconds - chunk_seconds, 0)
        if self._best == math.inf:
            self._latency, self._chunk_seconds = latency, chunk_seconds
        self._latency += _SMOOTHING * (latency - self._latency)
        self._chunk_seconds += _SMOOTHING * (chunk_seconds - self._chunk_seconds)
        # A full link shows between chunks. A full CPU shows before the first, as sockets buffer.
        two_chunks = self._latency + 2 * self._chunk_seconds
        # If even the fewest connections are slow, it is not we who slow them: the best is stale.
        doubt = 1.05 if self._width <= _MIN_WIDTH else 1
        self._best = min(self._best * doubt, two_chunks)
        slowdown = two_chunks / self._best
        self._width += 2 if slowdown < 1.2 else 0.5 if slowdown < 2 else -0.25
        self._width = max(min(self._width, self.max_width), _MIN_WIDTH)
