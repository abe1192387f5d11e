"""A fleet of real planners on made-up links, in made-up time. A seed decides everything.

Each node runs `FleetPlanner`. What stands around it is modelled: a disk that takes no time, links
that carry one chunk after another, and a server that follows the rules of `peers.app`. To keep
large fleets affordable, a simulated chunk stands for a whole stripe.
"""

import functools
import heapq
import itertools
import random
from typing import NamedTuple
from unittest import mock

from modelcache.cas.reading import Miss
from modelcache.cas.tables import Table
from modelcache.errors import Corrupt, NotFound, Throttled, Unavailable
from modelcache.fill import protocol as p
from modelcache.fill import ranking
from modelcache.fill.fleet_planner import FleetPlanner
from modelcache.fill.routing import NotYet
from modelcache.fill.state import TABLE, Errand, SnapshotFile
from modelcache.fill.statistics import Statistics
from modelcache.fill.tunables import Sharing, Tunables
from modelcache.snapshot.digests import CHUNK_SIZE, BlobSpec
from modelcache.sources.source import Policy
from modelcache.tiers import DEFAULT_CAP, Budget

STRIPE = Sharing().stripe_chunks * CHUNK_SIZE
BUDGET = Budget.for_cap(DEFAULT_CAP, serves_peers=True)
_SHARING = Sharing(stripe_chunks=1)
_TICK = 0.1


class Links(NamedTuple):
    """In bytes a second, and seconds."""

    origin: float = 10e9
    origin_connection: float = 60e6
    origin_latency: float = 0.03
    upload: float = 2 * DEFAULT_CAP
    download: float = 500e6
    latency: float = 0.001
    stripe: float = STRIPE
    """The bytes that one simulated chunk stands for."""


class Outcome(NamedTuple):
    seconds: float
    origin: float
    """What the origin sent, as a multiple of the model."""
    upload: float
    """The most that any node sent, likewise."""


class Link:
    def __init__(self, rate):
        self.rate, self.free_at, self.sent = rate, 0.0, 0

    def carry(self, size, now):
        self.free_at, self.sent = max(self.free_at, now) + size / self.rate, self.sent + size
        return self.free_at


class Node:
    def __init__(self, world, name):
        self.world, self.name = world, name
        self.planner = FleetPlanner(
            Tunables(BUDGET.connections, BUDGET.socket_bytes, 120),
            Statistics(),
            world.random,
            _SHARING,
        )
        self.up, self.down = Link(world.links.upload), Link(world.links.download)
        self.stored, self.errands, self.running = set(), {}, set()
        self.requests = 0
        self.fault = self.done_at = None
        """One of "dead", "silent", "stalling" and "lying"."""

    def join(self, members):
        peers = [Policy(-2, is_origin=False, members=members, own_name=self.name)]
        self.tell(p.SourcesChanged([*peers * (len(members) > 1), Policy(0)]))

    def load(self):
        self.tell(p.Wanted(self.world.file, "the load"))

    def tell(self, event):
        if self.fault in ("dead", "silent"):
            return
        world = self.world
        for action in self.planner.step(event, world.now):
            match action:
                case p.Start(job):
                    self.running.add(job)
                    world.after(world.links.latency, self._request, job)
                case p.Cancel(job):
                    world.after(0, self._end, job, None)
                case p.Prepare(fill, chunks, _, _):
                    world.after(0, self._prepare, fill, chunks)
                case p.ReadBack(read) if read.first in self.stored:
                    world.after(0, self._wake, read.first)
                case p.ReadBack(read):
                    world.after(0, self.tell, p.Missed(read, Miss(is_gone=True)))
                case p.Settled(_, owners, error) if owners:
                    assert error is None, error
                    self.done_at = world.now

    def _prepare(self, fill, chunks):
        stored = [range(index, index + 1) for index in self.stored - {TABLE}]
        table = Table(b"", 0) if TABLE in self.stored else None
        self.tell(p.Prepared(fill, chunks, bool(chunks), False, False, stored, table))

    def _wake(self, index):
        for send in self.errands.pop(index, ((), ()))[1]:
            send()

    def _request(self, job):
        world, links = self.world, self.world.links
        if job not in self.running:
            return
        if job.ask:
            world.nodes[job.ask.member].serve(self, job)
        else:
            least = links.origin_latency + self.size_of(job) / links.origin_connection
            self.receive(job, world.origin, world.now + least)

    def size_of(self, job):
        return (
            self.world.links.stripe if job.start != TABLE else self.world.file.spec.table_size * 8
        )

    def receive(self, job, link, earliest=0.0):
        world, size = self.world, self.size_of(job)
        at = max(link.carry(size, world.now), self.down.carry(size, world.now), earliest)
        world.after(at - world.now, self._land, job)
        return at - world.now

    def _land(self, job):
        if job not in self.running:
            return
        if job.start != TABLE and not job.fill.table:
            self.world.after(_TICK, self._land, job)
            return
        self.stored.add(index := job.start)
        self.tell(
            p.TableArrived(job, Table(b"", 0)) if index == TABLE else p.Arrived(job, index, True)
        )
        self._wake(index)
        self._end(job, None)

    def _end(self, job, error):
        if job in self.running:
            self.running.remove(job)
            self.tell(p.JobEnded(job, error))

    def serve(self, client, job):
        world, index, ask = self.world, job.start, job.ask
        refuse = functools.partial(world.after, world.links.latency, client._end, job)
        faults = {"dead": Unavailable("refused"), "lying": Corrupt("wrong"), "stalling": NotYet("")}
        if self.fault:
            return self.fault == "silent" or refuse(faults[self.fault])
        if self.requests >= BUDGET.peer_requests:
            return refuse(Throttled("busy"))
        is_open = True

        def leave():
            self.requests -= 1

        def answer():
            nonlocal is_open
            if is_open and index in self.stored and job in client.running:
                world.after(client.receive(job, self.up), leave)
            elif is_open:
                leave()
                refuse(NotYet("later"))
            is_open = False

        blob = world.file.spec.blob
        if index in self.stored:
            self.requests += 1
            return answer()
        if not (ask.may_wait and ranking.outranks(self.name, ask.asker, blob, index)):
            return refuse(NotFound("lacking"))
        self.requests += 1
        ordered, waiting = self.errands.setdefault(index, (set(), []))
        waiting.append(answer)
        if ask.is_urgent not in ordered:
            ordered.add(ask.is_urgent)
            errand = Errand(world.file, index, None, ask.is_urgent)
            self.tell(p.Opened(world.file) if index == TABLE else p.Asked(errand))
        return world.after(_SHARING.hold_seconds, answer)


class World:
    def __init__(self, nodes, stripes, links=Links(), seed=0):  # noqa: B008
        self.random, self.links, self.now = random.Random(seed), links, 0.0
        self.origin = Link(links.origin)
        spec = BlobSpec(self.random.randbytes(32).hex(), stripes * CHUNK_SIZE, "f" * 64)
        self.file = SnapshotFile(spec, "snapshot", "model.safetensors")
        self._queue, self._order = [], itertools.count()
        self.nodes = {f"node{at}": Node(self, f"node{at}") for at in range(nodes)}
        members = tuple(self.nodes)
        for node in self.nodes.values():
            node.join(members)

    def after(self, seconds, work, *arguments):
        heapq.heappush(self._queue, (self.now + seconds, next(self._order), work, arguments))

    def run(self, loaders=None):
        """These nodes, or all, start to load within a tenth of a second of each other."""
        loaders, start, sent = list(loaders or self.nodes.values()), self.now, self.origin.sent
        for node in loaders:
            self.after(self.random.uniform(0, 0.1), node.load)
        # Every node would work out the same ranking.
        with mock.patch.object(ranking, "rank", functools.cache(ranking.rank)):
            while not all(node.done_at or node.fault for node in loaders):
                until = self.now + _TICK
                while self._queue and self._queue[0][0] < until:
                    self.now, _, work, arguments = heapq.heappop(self._queue)
                    work(*arguments)
                self.now = until
                for node in self.nodes.values():
                    node.tell(p.Tick())
        size = self.file.spec.chunks * self.links.stripe
        return Outcome(
            max(node.done_at or 0 for node in loaders) - start,
            (self.origin.sent - sent) / size,
            max(node.up.sent for node in self.nodes.values()) / size,
        )
