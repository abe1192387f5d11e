"""The worker's side of its fetchers, which start on demand and leave when they are idle.

A mount keeps an unused one as its standby, or each load would begin by waiting for one to start.
A fetcher that dies, or falls silent, ends its jobs with a failure, and the planner asks again.
Nothing here blocks but `wait`. The caller holds one lock around every other call.
"""

import logging
import os
import select
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress

from modelcache.errors import Unavailable
from modelcache.threads import Pool
from modelcache.tiers import Budget
from modelcache.transfer import messages
from modelcache.transfer.messages import Alive, Ended, Fetch, Order, Report

log = logging.getLogger(__name__)

_JOBS_A_FETCHER = 4
_IDLE_SECONDS = 10
_HUNG_SECONDS = 20
# With many jobs running, taking their reports in bunches costs far less for each.
_GATHER_SECONDS, _GATHER_FROM = 0.003, 8


class FetcherLost(Unavailable):
    """This says nothing about the source."""


class _Process:
    def __init__(self, link: socket.socket) -> None:
        self.link = link
        self.child: subprocess.Popen[bytes] | None = None
        self.decoder = messages.Decoder()
        self.unsent = bytearray()
        self.jobs: dict[int, int] = {}
        """How many buffers each may hold."""
        self.given = 0
        """How many chunks it has been asked for, by which equally busy ones take turns."""
        self.is_ready = False
        self.buffer_bytes = 0
        self.started_at = self.heard_at = self.used_at = time.monotonic()

    def is_responsive(self, now: float) -> bool:
        """One that has stopped is passed over long before it is given up."""
        return self.is_ready and now - self.heard_at < 3 * messages.HEARTBEAT_SECONDS


class Fetchers:
    def __init__(self, budget: Budget, device: int | None) -> None:
        """With the FUSE `device`, fetchers answer reads themselves."""
        self.limit = budget.fetchers
        self._buffers_each = -(-budget.connections // budget.fetchers)
        self.lost_at = self._read_back_at = 0.0
        self._read_backs, self._their_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._read_backs.setblocking(False)
        queue = self._their_end.fileno()
        self._arguments = [-1 if device is None else device, queue, budget.socket_bytes]
        self._inherited = [] if device is None else [device, queue]
        self._poll = select.epoll()
        self._bell = os.eventfd(0, os.EFD_CLOEXEC)
        self._poll.register(self._bell, select.EPOLLIN)
        self._woke_at = 0.0
        self._processes: dict[int, _Process] = {}
        self._by_job: dict[int, _Process] = {}
        # One lasting thread, since a child's death signal comes when the thread that made it ends.
        self._parent = Pool("fetcher-parent", 1)
        self._standbys = 0 if device is None else 1
        self.have_at_least(self._standbys)

    @property
    def pids(self) -> list[int]:
        return [p.child.pid for p in list(self._processes.values()) if p.child]

    @property
    def buffer_bytes(self) -> int:
        return sum(process.buffer_bytes for process in list(self._processes.values()))

    def have_at_least(self, count: int) -> None:
        while len(self._processes) < min(count, self.limit):
            ours, theirs = socket.socketpair()
            ours.setblocking(False)
            self._processes[ours.fileno()] = process = _Process(ours)
            self._poll.register(ours, select.EPOLLIN)
            self._parent.submit(self._spawn, process, theirs)

    def _spawn(self, process: _Process, link: socket.socket) -> None:
        """If this fails, the closed link tells of it like any other death."""
        command = [sys.executable, "-P", "-m", __package__, link.fileno(), *self._arguments]
        with link:
            try:
                process.child = subprocess.Popen(
                    list(map(str, command)),
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    pass_fds=[link.fileno(), *self._inherited],
                    env=os.environ | {"MALLOC_ARENA_MAX": "1"},
                )
            except OSError as error:
                log.error("cannot start a fetcher: %s", error)

    def start(self, order: Fetch, affinity: int | None) -> None:
        """Jobs with the same `affinity` go to the same fetcher, if there is a choice."""
        self.have_at_least(len(self._by_job) // _JOBS_A_FETCHER + 1)
        now, everyone = time.monotonic(), list(self._processes.values())
        # A fetcher is slow to give buffers back, so past its share a job waits for one that starts.
        roomy = [p for p in everyone if sum(p.jobs.values()) + order.buffers <= self._buffers_each]
        processes = (
            [process for process in roomy if process.is_responsive(now)]
            or [process for process in roomy if not process.is_ready]
            or [process for process in everyone if process.is_responsive(now)]
            or everyone
        )
        if affinity is None:
            process = min(processes, key=lambda process: (len(process.jobs), process.given))
        else:
            process = processes[affinity % len(processes)]
        process.jobs[order.job] = order.buffers
        process.given += order.end - order.start
        self._by_job[order.job] = process
        self.tell(order)

    def read_back(self, order: bytes) -> bool:
        """Queue a read for whichever fetcher is free. False if there is none to take it."""
        now = time.monotonic()
        if not any(process.is_responsive(now) for process in self._processes.values()):
            return False
        try:
            self._read_backs.send(order)
        except OSError:  # the queue is full
            return False
        self._read_back_at = now
        return True

    def tell(self, order: Order) -> None:
        """Ignored if the job has not started, or has ended."""
        if process := self._by_job.get(order.job):
            was_idle = not process.unsent
            process.unsent += messages.encode(order)
            if was_idle and not self._flush(process):
                self._poll.modify(process.link, select.EPOLLIN | select.EPOLLOUT)

    def _flush(self, process: _Process) -> bool:
        with suppress(OSError):  # if it has died, we will read that
            del process.unsent[: process.link.send(process.unsent)]
        return not process.unsent

    def wait(self, seconds: float) -> list[tuple[int, int]]:
        rest = self._woke_at + _GATHER_SECONDS - time.monotonic()
        if rest > 0 and len(self._by_job) >= _GATHER_FROM:
            time.sleep(rest)
        ready = self._poll.poll(seconds)
        self._woke_at = time.monotonic()
        return ready

    def wake(self) -> None:
        """End this and every later `wait` at once."""
        os.eventfd_write(self._bell, 1)

    def reports(self, ready: list[tuple[int, int]]) -> Iterator[Report]:
        for fd, condition in ready:
            if not (process := self._processes.get(fd)):
                continue
            if condition & select.EPOLLOUT and self._flush(process):
                self._poll.modify(fd, select.EPOLLIN)
            try:
                data = process.link.recv(1 << 16)
            except BlockingIOError:
                continue
            except ConnectionError:
                data = b""
            if not data:
                yield from self._lose(process, "a fetcher has died")
            process.heard_at = time.monotonic()
            for report in process.decoder.feed(data):
                if isinstance(report, Alive):
                    process.is_ready, process.buffer_bytes = True, report.buffer_bytes
                    continue
                if isinstance(report, Ended):
                    process.used_at = process.heard_at
                    del self._by_job[report.job], process.jobs[report.job]
                yield report

    def tidy(self) -> Iterator[Report]:
        """Let idle fetchers go, and kill those that hang."""
        now = time.monotonic()
        for process in list(self._processes.values()):
            if now - process.heard_at > _HUNG_SECONDS:
                yield from self._lose(process, "a fetcher hangs, and is killed")
            elif self._is_standby(process):
                process.used_at = now  # or it would leave as soon as a load had started another
            elif (
                not process.jobs and now - max(process.used_at, self._read_back_at) > _IDLE_SECONDS
            ):
                self._remove(process)
                self.have_at_least(self._standbys)

    def _is_standby(self, process: _Process) -> bool:
        """One that has been used is never the standby, since it does not give its buffers back."""
        was_used = process.given or self._read_back_at > process.started_at
        return not was_used and len(self._processes) <= self._standbys

    def _lose(self, process: _Process, reason: str) -> Iterator[Report]:
        log.warning("%s; its %d requests will be made again", reason, len(process.jobs))
        self._remove(process)
        for job in process.jobs:
            del self._by_job[job]
            yield Ended(job, FetcherLost(reason))

    def _remove(self, process: _Process) -> None:
        self.lost_at = time.monotonic()
        self._poll.unregister(process.link)
        del self._processes[process.link.fileno()]
        process.link.close()
        self._parent.submit(_reap, process)

    def close(self) -> None:
        """Returns once no fetcher can write any more."""
        for process in list(self._processes.values()):
            self._remove(process)
            _reap(process)
        self._by_job.clear()
        self._parent.close()
        for part in (self._poll, self._read_backs, self._their_end):
            part.close()
        os.close(self._bell)


def _reap(process: _Process) -> None:
    if process.child:
        process.child.kill()
        with suppress(subprocess.TimeoutExpired):  # it may be stuck in a volume
            process.child.wait(1)
