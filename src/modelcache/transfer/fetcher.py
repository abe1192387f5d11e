"""A fetcher's loop, which takes the worker's orders and drives the connections.

The loop never waits on a disk. Writer threads store its chunks, and when they fall behind it stops
reading from the network until they catch up. A job that reads a file has a thread to itself, since
a volume can hang.
"""

import functools
import os
import select
import socket
import threading
import time
from collections.abc import Callable
from queue import SimpleQueue

from modelcache.disk.buffers import SMALL, Buffer, allocated_bytes, give_back
from modelcache.disk.direct import DirectFile
from modelcache.errors import Corrupt, ModelcacheError, NotFound, Unavailable
from modelcache.locations import FilePath
from modelcache.snapshot.digests import CHUNK_SIZE
from modelcache.tiers import WRITE_QUEUE_CHUNKS
from modelcache.transfer import messages
from modelcache.transfer.http import Connections, Get
from modelcache.transfer.landing import Landing, Store
from modelcache.transfer.messages import HEARTBEAT_SECONDS, Refusal
from modelcache.transfer.read_back import start_readers


class _Threads:
    """Runs each call at once, on an idle thread or a new one, up to a limit."""

    def __init__(self, limit: float) -> None:
        self._calls: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._limit = limit
        self._lock = threading.Lock()
        self._threads = self.unfinished = 0
        self.on_finished: Callable[[], None] = lambda: None

    def submit(self, call: Callable[[], None]) -> None:
        with self._lock:
            self.unfinished += 1
        if self._threads < min(self.unfinished, self._limit):
            self._threads += 1
            threading.Thread(target=self._work, daemon=True).start()
        self._calls.put(call)

    def _work(self) -> None:
        while True:
            self._calls.get()()
            with self._lock:
                self.unfinished -= 1
            self.on_finished()


class Fetcher:
    def __init__(
        self, link: socket.socket, device: int, read_backs: int, socket_bytes: int
    ) -> None:
        """`device` is -1 if there is no mount."""
        self._link = link
        self._device = device
        self._sending = threading.Lock()
        self._decoder = messages.Decoder()
        self._poll = select.epoll()
        self._poll.register(link, select.EPOLLIN)
        self._connections = Connections(self._poll, socket_bytes)
        self._landings: dict[int, Landing] = {}
        self._gets: dict[int, Get] = {}
        self._awaiting_digests: dict[int, Buffer] = {}
        self._news = threading.Condition()
        self._file_readers = _Threads(float("inf"))
        self._writers = _Threads(WRITE_QUEUE_CHUNKS)
        self._writers.on_finished = self._resume
        self._paused = False
        self._bell = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        if device >= 0:
            start_readers(socket.socket(fileno=read_backs), device, self._report)

    def run(self) -> None:
        """Returns when the worker has closed the link."""
        link, connections, beat_at = self._link.fileno(), self._connections, 0.0
        while True:
            began = time.monotonic()
            if began >= beat_at:
                # The budget counts each job once, and its next may go to another fetcher.
                orders = [landing.order for landing in list(self._landings.values())]
                give_back(keep=sum(order.buffers for order in orders) + WRITE_QUEUE_CHUNKS)
                self._report(messages.Alive(allocated_bytes()))
                beat_at = began + HEARTBEAT_SECONDS
            wake_at = min(beat_at, connections.timer or beat_at)
            for fd in self._ready(max(wake_at - began, 0)):
                if fd == link:
                    if not self._take_orders():
                        return
                elif self._can_store():
                    connections.serve(fd)
            connections.advance()
            connections.let_bytes_gather(began)

    def _can_store(self) -> bool:
        return self._writers.unfinished < WRITE_QUEUE_CHUNKS

    def _ready(self, seconds: float) -> list[int]:
        self._paused = True  # before the test, so that a writer that ends meanwhile rings
        if self._can_store():
            self._paused = False
            return [fd for fd, _ in self._poll.poll(0 if self._connections.resume() else seconds)]
        ready = select.select([self._link.fileno(), self._bell], [], [], seconds)[0]
        if self._bell in ready:
            os.eventfd_read(self._bell)
            ready.remove(self._bell)
        return ready

    def _resume(self) -> None:
        if self._paused:
            os.eventfd_write(self._bell, 1)

    def _report(self, report: messages.Report) -> None:
        if isinstance(report, messages.Ended):
            del self._landings[report.job]
        data = messages.encode(report)
        with self._sending:
            try:
                self._link.sendall(data)
            except ConnectionError:
                os._exit(0)

    def _take_orders(self) -> bool:
        try:
            data = self._link.recv(1 << 16)
        except ConnectionError:
            return False
        for order in self._decoder.feed(data):
            if isinstance(order, messages.Fetch):
                self._start(order)
            elif landing := self._landings.get(order.job):
                self._amend(landing, order)
        return bool(data)

    def _amend(self, landing: Landing, order: messages.Order) -> None:
        if isinstance(order, messages.Attach):
            landing.waiters.append(order.waiter)
            return
        with self._news:
            if isinstance(order, messages.Digests):
                landing.digests = order.digests
            else:
                landing.cancelled = True
            self._news.notify_all()
        if get := self._gets.get(order.job):
            if landing.cancelled:
                self._connections.cancel(get)
        elif buffer := self._awaiting_digests.pop(order.job, None):
            landing.end(None if landing.cancelled else self._land_late(landing, buffer))

    def _start(self, order: messages.Fetch) -> None:
        landing = self._landings[order.job] = Landing(order, self._device, self._report)
        landing.take_what_is_at_hand()
        if landing.is_done:
            landing.end(None)
        elif isinstance(order.location, FilePath):
            self._file_readers.submit(functools.partial(self._copy, landing, order.location))
        else:
            extent = range(landing.next * CHUNK_SIZE, min(order.end * CHUNK_SIZE, order.size))
            on_chunk = functools.partial(self._land, landing)
            get = Get(order.location, extent, on_chunk, functools.partial(self._end, landing))
            if order.destinations:  # libcurl reads on its timers too, when no socket is served
                get.may_finish_a_chunk = self._can_store
            self._gets[order.job] = get
            self._connections.start(get, order.socket_bytes)

    def _land(self, landing: Landing, buffer: Buffer) -> None:
        if landing.digests is None:  # only a job of one chunk starts without them
            self._awaiting_digests[landing.order.job] = buffer
        elif store := landing.take(buffer):
            self._store(landing, store)

    def _store(self, landing: Landing, store: Store) -> None:
        # A small file only goes to the page cache, which is quicker than waking a thread.
        if landing.order.destinations and landing.order.size > SMALL:
            self._writers.submit(store)
        else:
            store()

    def _land_late(self, landing: Landing, buffer: Buffer) -> Corrupt | None:
        try:
            self._land(landing, buffer)
        except Corrupt as error:
            return error
        return None

    def _end(self, landing: Landing, failure: ModelcacheError | Refusal | None) -> None:
        job = landing.order.job
        landing.round_trip = self._gets.pop(job).round_trip
        if landing.cancelled:
            self._awaiting_digests.pop(job, None)
            landing.end(None)
        elif job not in self._awaiting_digests:
            landing.end(failure)
        elif landing.digests is not None:
            landing.end(self._land_late(landing, self._awaiting_digests.pop(job)))

    def _copy(self, landing: Landing, source: FilePath) -> None:
        try:
            file = DirectFile(source.path, landing.order.size)
            while not (landing.is_done or landing.cancelled):
                if len((buffer := file.chunk(landing.next)).data) < landing.next_length:
                    raise Corrupt("it is too short")
                with self._news:
                    self._news.wait_for(lambda: landing.digests or landing.cancelled)
                if not landing.cancelled and (store := landing.take(buffer)):
                    store()
                store = None
                del buffer
        except FileNotFoundError, NotADirectoryError, IsADirectoryError:
            if source.marker and not os.path.exists(source.marker):
                landing.end(Unavailable(f"{source.marker} is missing; check --origin"))
            else:
                landing.end(NotFound("it does not exist"))
        except OSError as error:
            landing.end(Unavailable(error.strerror))
        except Corrupt as error:
            landing.end(error)
        else:
            landing.end(None)
