"""The planner in a made-up world, with no thread, disk, network or real time."""

import random

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from modelcache.cas.reading import Miss
from modelcache.cas.tables import Table
from modelcache.errors import Corrupt, NotFound, Throttled, Unavailable
from modelcache.fill import protocol as p
from modelcache.fill.planner import Planner
from modelcache.fill.state import CLAIMED, MISSING, TABLE, Read, SnapshotFile
from modelcache.fill.statistics import Statistics
from modelcache.fill.tunables import Tunables
from modelcache.snapshot.digests import BlobSpec
from modelcache.sources.source import Policy
from modelcache.transfer.pool import FetcherLost
from support import MIB

TIMEOUT = 30
TUNABLES = Tunables(connections=12, socket_bytes=448 << 10, read_timeout=TIMEOUT, window=2)
ORIGIN = Policy(0)
VOLUME = Policy(1, share=0.4, can_race=False, is_origin=False, is_remote=False)
FILES = [
    SnapshotFile(BlobSpec(digit * 64, size, "f" * 64 if size > MIB else None), snapshot, path)
    for digit, size, snapshot, path in [
        ("1", 100, "a", "config.json"),
        ("2", MIB, "a", "tokenizer.json"),
        ("3", 3 * MIB + 5, "a", "model.safetensors"),
        ("4", 24 * MIB, "b", "model.safetensors"),
        ("5", 12 * MIB, "b", "rows.parquet"),
    ]
]
FAULTS = [Unavailable("503"), Throttled("429"), NotFound("gone"), Corrupt("wrong")]
files, picks = st.sampled_from(FILES), st.integers(0, 1000)


class World:
    """Stands in for the driver. Nothing happens in it until a test makes it happen."""

    def __init__(self, sources=(ORIGIN,), tunables=TUNABLES, round_trip=0):
        self.round_trip = round_trip
        self.planner = Planner(tunables, Statistics(), random.Random(0))
        self.now = 0.0
        self.disk = {}
        """The good chunks of each blob that has a file."""
        self.named, self.damaged, self.tables = set(), set(), set()
        self.has_room = self.takes_writes = True
        self.jobs, self.cancelled = [], set()
        self.waiters = {}
        self.chores = []
        """Each `Prepare` and `ReadBack` that the disk has not got to."""
        self.reads, self.answers = [], {}
        self.owners, self.outcomes = set(), {}
        self.fetched = 0
        self.tell(p.SourcesChanged(sources))

    def tell(self, event):
        for action in self.planner.step(event, self.now):
            match action:
                case p.ReadBack() | p.Prepare():
                    self.chores.append(action)
                case p.Answered(read, error):
                    self.answer(read, error)
                case p.Start(job):
                    self.jobs.append(job)
                    self.waiters[job] = list(job.reads)
                case p.Attach(job, read):
                    self.waiters[job].append(read)
                case p.Cancel(job):
                    self.cancelled.add(job)
                case p.Settled(_, owners, error):
                    for owner in owners:
                        self.owners.remove(owner)
                        self.outcomes[owner] = error

    def answer(self, read, error):
        assert read not in self.answers, "a read was answered twice"
        self.answers[read] = error

    def read(self, file, offset, length):
        length = min(length, file.spec.size - offset)
        self.reads.append(read := Read(file, offset, length, None, unique=len(self.reads) + 1))
        self.tell(p.Asked(read))
        return read

    def want(self, file):
        self.owners.add(owner := object())
        self.tell(p.Wanted(file, owner))
        return owner

    def do_chore(self, position=0):
        match self.chores.pop(position):
            case p.ReadBack(read):
                spec = read.file.spec
                bad = tuple({read.first, read.last} - self.disk.get(spec, set()))
                if spec not in self.disk:
                    self.tell(p.Missed(read, Miss(is_gone=True)))
                elif spec.table and not (read.table or spec in self.tables):
                    self.tell(p.Missed(read, Miss()))
                elif bad:
                    self.tell(p.Missed(read, Miss(bad)))
                else:
                    self.answer(read, None)
            case p.Prepare(fill, chunks, _, discard):
                spec = fill.spec
                if discard and self.takes_writes:
                    self.remove(spec)
                was_absent, is_named = spec not in self.disk, spec in self.named
                damaged = {index for other, index in self.damaged if other == spec}
                stored = [range(i, i + 1) for i in self.disk.get(spec, set()) | damaged]
                is_granted = bool(chunks) and self.has_room and not is_named
                if is_granted and spec.table:
                    self.disk.setdefault(spec, set())
                table = Table(b"", 0) if spec in self.tables else None
                self.tell(p.Prepared(fill, chunks, is_granted, was_absent, is_named, stored, table))

    def do_all_chores(self):
        while self.chores:
            self.do_chore()

    def remove(self, spec):
        self.disk.pop(spec, None)
        self.named.discard(spec)
        self.damaged = {pair for pair in self.damaged if pair[0] != spec}

    def can_advance(self, job):
        return job in self.cancelled or job.start == TABLE or job.fill.table is not None

    def advance(self, job):
        """Deliver a job's next chunk, or end it."""
        spec, index = job.fill.spec, job.next
        if index == job.end or job in self.cancelled:
            self.end(job, None)
        elif index == TABLE:
            self.tables |= {spec} if self.has_room else set()
            self.tell(p.TableArrived(job, Table(b"", 0)))
        else:
            has_file = (spec in self.disk or not spec.table) and spec not in self.named
            if stored := job.keeps and self.takes_writes and has_file:
                self.disk.setdefault(spec, set()).add(index)
                self.damaged.discard((spec, index))
            self.fetched += 1
            answered = [read.unique for read in self.waiters[job] if read.last == index]
            self.tell(p.Arrived(job, index, stored, answered))

    def end(self, job, error):
        self.jobs.remove(job)
        self.tell(p.JobEnded(job, error, self.round_trip * job.lane.policy.is_remote))

    def wait(self, seconds):
        self.now += seconds
        self.tell(p.Tick())

    def run(self, sources_work=True):
        """Go on until nothing is left to do."""
        for _ in range(20_000):
            ready = [job for job in self.jobs if self.can_advance(job)]
            ready = [job for job in ready if sources_work or job in self.cancelled]
            if self.chores:
                self.do_chore()
            elif ready:
                self.advance(ready[0])
            elif self.owners or len(self.answers) < len(self.reads):
                self.wait(0.5)
            else:
                return
        raise AssertionError("it never ends")


class PlannerMachine(RuleBasedStateMachine):
    @initialize(
        sources=st.sampled_from([(ORIGIN,), (VOLUME, ORIGIN)]),
        round_trip=st.sampled_from([0.001, 0.03]),
        recovers=st.booleans(),
    )
    def start(self, sources, round_trip, recovers):
        self.world, self.recovers = World(sources, round_trip=round_trip), recovers

    def pick(self, jobs, pick):
        return jobs[pick % len(jobs)]

    @rule(
        file=files,
        where=st.floats(0, 0.999),
        length=st.sampled_from([4096, MIB]),
        count=st.integers(1, 5),
        is_disk_quick=st.booleans(),
    )
    def read(self, file, where, length, count, is_disk_quick):
        start = int(file.spec.size * where) // 4096 * 4096
        for offset in range(start, file.spec.size, length)[:count]:
            self.world.read(file, offset, length)
        if is_disk_quick:
            self.world.do_all_chores()

    @rule(file=files)
    def open(self, file):
        self.world.tell(p.Opened(file))

    @rule(file=files)
    def want(self, file):
        self.world.want(file)

    @precondition(lambda self: self.world.owners)
    @rule()
    def cancel_every_want(self):
        while self.world.owners:
            self.world.tell(p.Unwanted(self.world.owners.pop()))

    @precondition(lambda self: self.world.chores)
    @rule(pick=picks, count=st.integers(1, 8))
    def the_disk_works(self, pick, count):
        for _ in range(count):
            if self.world.chores:
                self.world.do_chore(pick % len(self.world.chores))

    @precondition(lambda self: self.world.jobs)
    @rule(pick=picks, count=st.integers(1, 12))
    def chunks_arrive(self, pick, count):
        for step in range(count):
            if ready := [job for job in self.world.jobs if self.world.can_advance(job)]:
                self.world.advance(self.pick(ready, pick + step))

    @precondition(lambda self: any(job.next < job.end for job in self.world.jobs))
    @rule(pick=picks, error=st.sampled_from(FAULTS))
    def a_job_fails(self, pick, error):
        self.world.end(self.pick([j for j in self.world.jobs if j.next < j.end], pick), error)

    @precondition(lambda self: self.world.jobs)
    @rule(which=st.integers(0, 1))
    def a_fetcher_dies(self, which):
        for job in self.world.jobs[which::2]:
            self.world.end(job, FetcherLost("it died"))

    @rule(seconds=st.sampled_from([0.05, 0.6, 4, TIMEOUT]))
    def all_stalls(self, seconds):
        self.world.wait(seconds)

    @rule(file=files, is_announced=st.booleans())
    def evict(self, file, is_announced):
        self.world.remove(file.spec)
        self.world.tables.discard(file.spec)
        if is_announced:
            self.world.tell(p.Evicted({file.spec.blob}))

    @rule(file=files, pick=picks)
    def a_chunk_rots(self, file, pick):
        if good := sorted(self.world.disk.get(file.spec, ())):
            self.world.disk[file.spec].remove(index := self.pick(good, pick))
            self.world.damaged.add((file.spec, index))

    @rule(file=files)
    def another_process_brings_a_blob(self, file):
        self.world.remove(file.spec)
        self.world.disk[file.spec] = set(range(file.spec.chunks))
        self.world.named.add(file.spec)

    @rule(has_room=st.booleans(), takes_writes=st.booleans())
    def the_disk_changes(self, has_room, takes_writes):
        self.world.has_room, self.world.takes_writes = has_room, takes_writes

    @rule(sources=st.sampled_from([(), (ORIGIN,), (VOLUME, ORIGIN)]))
    def the_sources_change(self, sources):
        self.world.tell(p.SourcesChanged(sources))

    @rule()
    def a_healthy_origin_ends_every_wait_and_answers_every_new_read(self):
        world, began = self.world, self.world.now
        world.tell(p.SourcesChanged((ORIGIN,)))
        world.run()
        assert world.now - began <= TUNABLES.longest_backoff + 1, "something waits for its timeout"
        world.wait(TUNABLES.longest_backoff)
        reads = [world.read(file, file.spec.size // 2, MIB) for file in FILES]
        world.run()
        assert [world.answers[read] for read in reads] == [None] * len(FILES)

    @invariant()
    def every_claimed_chunk_has_a_live_job(self):
        for fill in self.world.planner.active.values():
            chunks = fill.chunks
            claimed = {i for i in range(TABLE, len(chunks) - 1) if chunks[i] == CLAIMED}
            assert claimed == fill.claims.keys()
            assert fill.missing == chunks.count(MISSING, 0, TABLE)
            for index, job in fill.claims.items():
                assert job in self.world.jobs and job not in self.world.cancelled
                assert job.start <= index < job.end and index not in job.landed

    @invariant()
    def the_budget_is_kept(self):
        jobs = self.world.jobs
        assert sum(job.weight for job in jobs) <= TUNABLES.connections
        on_the_volume = sum(job.weight for job in jobs if job.lane.policy == VOLUME)
        assert on_the_volume <= TUNABLES.connections * VOLUME.share

    def teardown(self):
        """Even if no source ever answers again, every read and every want gets its answer."""
        if world := getattr(self, "world", None):
            if self.recovers:
                self.a_healthy_origin_ends_every_wait_and_answers_every_new_read()
            began = world.now
            world.run(sources_work=False)
            assert world.now - began <= 2 * TIMEOUT + 1
            assert world.answers.keys() == set(world.reads) and not world.owners


TestPlanner = PlannerMachine.TestCase
TestPlanner.settings = settings(
    max_examples=400, stateful_step_count=40, suppress_health_check=list(HealthCheck)
)


def test_many_readers_of_one_chunk_cause_one_fetch():
    world = World()
    reads = [world.read(FILES[3], 5 * MIB + 4096 * n, 4096) for n in range(50)]
    world.run()
    assert (world.fetched, {world.answers[read] for read in reads}) == (1, {None})


def test_a_job_that_crawls_is_raced_on_a_blob_that_was_throttled():
    world = World()
    read = world.read(FILES[1], 0, MIB)
    world.do_all_chores()
    world.end(world.jobs[0], Throttled("429"))
    world.wait(1)
    (crawling,) = world.jobs
    world.wait(2)
    (rival,) = set(world.jobs) - {crawling}
    world.advance(rival)
    assert world.answers[read] is None


def test_a_throttled_table_is_not_kept_waiting_by_the_jobs_that_wait_for_it():
    world = World()
    reads = [world.read(FILES[3], index * MIB, MIB) for index in range(4)]
    world.do_all_chores()
    table, *others = world.jobs
    assert table.start == TABLE and others
    world.end(table, Throttled("429"))
    world.run()
    assert [world.answers[read] for read in reads] == [None] * 4


@pytest.mark.parametrize(("round_trip", "socket_bytes"), [(0.001, 448 << 10), (0.03, 2383 << 10)])
def test_a_long_path_gets_larger_buffers_on_fewer_connections(round_trip, socket_bytes):
    world = World(tunables=TUNABLES._replace(connections=40), round_trip=round_trip)
    world.want(FILES[2])
    world.run()
    large = FILES[3]._replace(spec=BlobSpec("6" * 64, 900 * MIB, "f" * 64))
    world.tables.add(large.spec)
    world.want(large)
    world.do_chore()
    assert {job.lane.socket_bytes for job in world.jobs} == {socket_bytes}
    budget = 40 * (MIB + TUNABLES.socket_bytes)
    assert 0.75 * budget < len(world.jobs) * (MIB + socket_bytes) <= budget


def test_a_reader_is_not_queued_behind_a_prefetch():
    world = World()
    world.want(FILES[3])
    world.do_chore()
    world.advance(world.jobs[0])
    assert len(world.jobs) > 5
    read = world.read(FILES[0], 0, 100)
    world.do_all_chores()
    assert read in world.jobs[-1].reads


def test_snapshots_take_turns():
    world = World()
    large = FILES[3]._replace(spec=BlobSpec("6" * 64, 900 * MIB, "f" * 64))
    world.tables = {large.spec, FILES[2].spec}
    world.want(large), (small := world.want(FILES[2]))
    while small not in world.outcomes:
        world.do_chore() if world.chores else world.advance(world.jobs[0])
    assert world.fetched < large.spec.chunks / 4


def test_a_cancelled_want_fetches_no_more():
    world = World()
    world.tables = {FILES[3].spec}
    owner = world.want(FILES[3])
    world.do_chore()
    world.tell(p.Unwanted(world.owners.pop()))
    world.run()
    assert (world.fetched, world.jobs, owner in world.outcomes) == (0, [], False)


def test_a_write_that_fails_still_gives_the_reader_its_bytes():
    world = World()
    world.takes_writes = False
    read = world.read(FILES[3], MIB + 4096, MIB)
    world.run()
    assert world.answers[read] is None and world.fetched <= 4


def test_a_good_copy_clears_the_count_of_wrong_ones():
    world = World()
    world.has_room = False  # so that each read fetches the chunk again
    for _ in range(TUNABLES.mismatch_attempts):
        read = world.read(FILES[3], 0, 4096)
        world.do_all_chores()
        while world.jobs[0].start == TABLE:
            world.advance(world.jobs[0])
            world.do_all_chores()
        world.end(world.jobs[0], Corrupt("wrong"))
        world.run()
        assert world.answers[read] is None


def test_a_job_that_keeps_nothing_is_charged_for_both_of_its_buffers():
    world = World()
    world.has_room, world.tables = False, {FILES[3].spec}
    for index in range(0, 24, 3):
        world.read(FILES[3], index * MIB + 4096, MIB)
    world.do_all_chores()
    assert [job.end - job.start for job in world.jobs] == [2] * (TUNABLES.connections // 2)
