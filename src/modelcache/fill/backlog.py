"""Which job to start next. This is a part of the planner, and as pure as the rest of it.

There are two kinds of work. Chunks that readers wait for always go first, and some connections are
kept free for them. The rest is fetching ahead, at which snapshots take turns, and within a snapshot
the blobs that are being read go first. A chunk is claimed by one job at a time, so any number of
readers cause one fetch.
"""

import itertools
import math
from collections import OrderedDict
from collections.abc import Callable, Sequence

from modelcache.errors import NotFound
from modelcache.fill.pace import Pace
from modelcache.fill.state import CLAIMED, MISSING, TABLE, Fill, Job, Lane, Phase, Read
from modelcache.fill.tunables import Tunables
from modelcache.sources.source import Policy
from modelcache.tiers import sockets_for_path

HasRoom = Callable[[Fill, int, bool], bool | None]
"""Whether so many more chunks of a blob can go to disk, for a reader or ahead of one. None means
that the disk has been asked."""


class _Turn:
    """The blobs of one snapshot that may have something to fetch ahead."""

    def __init__(self) -> None:
        self.is_private = False
        self.hot: dict[Fill, None] = {}
        self.cold: dict[Fill, None] = {}


class Backlog:
    def __init__(self, tunables: Tunables, has_room: HasRoom) -> None:
        self._tunables = tunables
        self._has_room = has_room
        self.lanes: list[Lane] = []
        self._known_lanes: dict[int, Lane] = {}
        self.jobs: dict[Job, None] = {}
        self.load = 0.0
        self._waited_for: OrderedDict[Fill, None] = OrderedDict()
        self._turns: OrderedDict[str, _Turn] = OrderedDict()
        self._jumped_at = -math.inf

    def use_sources(self, policies: Sequence[Policy]) -> None:
        known, tunables = self._known_lanes, self._tunables
        self.lanes = [known.setdefault(p.id, Lane(p, Pace(0))) for p in policies]
        # A source that falls silent must leave some connections for the others.
        is_shared = sum(not policy.is_private for policy in policies) > 1
        most = tunables.connections - is_shared * max(tunables.connections // 6, 2)
        for lane, policy in zip(self.lanes, policies, strict=True):
            lane.policy, lane.limit = policy, max(most * policy.share, 2)
            lane.pace.max_width = max(int(lane.limit - tunables.spare * policy.share), 1)

    def note_path(self, lane: Lane, round_trip: float) -> None:
        """On a long path, the same memory carries more in fewer connections with larger buffers.

        This is settled once, before our own load lengthens the path, as a buffer never shrinks.
        """
        if lane.socket_bytes is None:
            usual = self._tunables.socket_bytes
            lane.socket_bytes, lane.long_job_weight = sockets_for_path(usual, round_trip)

    def consider(self, fill: Fill) -> None:
        """Something has changed that may give a blob work. It stays queued while it has any."""
        if fill.phase is Phase.ENDED:
            return
        if fill.reads or fill.wants_table:
            self._waited_for[fill] = None
        if fill.owners or fill.evidence.allowance(fill.evidence.cursor):
            turn = self._turns.get(fill.file.snapshot) or _Turn()
            self._turns[fill.file.snapshot] = turn
            turn.is_private |= fill.file.private
            (turn.hot if fill.evidence.is_hot else turn.cold)[fill] = None

    def route(self, fill: Fill) -> list[Lane]:
        """The sources that may have a blob, in the order in which to try them."""
        return [lane for lane in self.lanes if fill.file.private or not lane.policy.is_private]

    def has_given_up(self, fill: Fill, lane: Lane, index: int) -> bool:
        """Whether a source is known to have no good copy of a chunk."""
        setback = fill.setbacks.get((lane.policy.id, index == TABLE))
        return self._is_spoilt(fill, lane, index) or bool(
            setback and isinstance(setback.error, NotFound)
        )

    def _is_spoilt(self, fill: Fill, lane: Lane, index: int) -> bool:
        attempts = self._tunables.mismatch_attempts if lane.policy.is_origin else 1
        return fill.mismatches.get((lane.policy.id, index), 0) >= attempts

    def _lane_for(
        self, fill: Fill, index: int, weight: float, now: float, keeps: bool = True
    ) -> Lane | None:
        """The first source that is in order. If it is busy, the job waits for it."""
        # The width may be taken up by jobs that wait for the table, so it never holds that back.
        if fill.is_at_its_width and index != TABLE:
            return None
        if not (lane := self._first_in_order(fill, index, now)):
            return None
        if index != TABLE and fill.spec.table:
            weight = lane.weight_of_long_job(keeps)  # or short jobs would take every gap for good
        is_free = self.load + weight <= self._tunables.connections
        return lane if is_free and lane.load + weight <= lane.limit else None

    def _first_in_order(self, fill: Fill, index: int, now: float) -> Lane | None:
        for lane in self.route(fill):
            setback = fill.setbacks.get((lane.policy.id, index == TABLE))
            is_resting = lane.stuck or (setback and now < setback.until)
            if not (is_resting or self._is_spoilt(fill, lane, index)):
                return lane
        return None

    def _weight(self, size: int) -> float:
        return self._tunables.small_job_weight if size <= self._tunables.small_job_bytes else 1

    def next_job(self, now: float) -> Job | None:
        if self.load >= self._tunables.connections:
            return None
        if job := self._for_a_reader(now) or self._ahead(now):
            self._begin(job, now)
        return job

    def _begin(self, job: Job, now: float) -> None:
        job.progress_at = now
        if job.end - job.start > 1:
            job.weight = job.lane.weight_of_long_job(job.keeps)
        for index in range(job.start, job.end) if job.keeps else ():
            job.fill.mark(index, CLAIMED, job)
        job.fill.jobs[job] = self.jobs[job] = None
        self._count(job, job.weight)

    def end(self, job: Job) -> None:
        del job.fill.jobs[job], self.jobs[job]
        job.lane.stuck.discard(job)
        self._count(job, -job.weight)

    def _count(self, job: Job, weight: float) -> None:
        self.load += weight
        job.lane.load += weight
        job.lane.load_ahead += weight * job.is_ahead

    def _for_a_reader(self, now: float) -> Job | None:
        for fill in list(self._waited_for):
            reads = [read for read in fill.reads if fill.lacks_a_job_for(read)]
            needs_table = fill.chunks[TABLE] == MISSING and (fill.reads or fill.wants_table)
            if fill.phase in (Phase.LOOKING, Phase.ENDED) or not (reads or needs_table):
                del self._waited_for[fill]
            elif (
                job := self._table(fill, False, now)
                if needs_table
                else self._meet(reads, fill, now)
            ):
                self._waited_for.move_to_end(fill)
                return job
        return None

    def _table(self, fill: Fill, is_ahead: bool, now: float) -> Job | None:
        weight = self._weight(fill.spec.table_size)
        if (lane := self._lane_for(fill, TABLE, weight, now)) is None:
            return None
        if is_ahead and not self._may_go_ahead(lane, now):
            return None
        return Job(fill, lane, TABLE, 0, now, weight, is_ahead, keeps=True)

    def _may_go_beside_table(self, fill: Fill, lane: Lane) -> bool:
        """This saves a round trip, but holds a connection, so some must stay free for tables."""
        free = min(lane.limit - lane.load, self._tunables.connections - self.load)
        return free > self._tunables.spare and not any(is_table for _, is_table in fill.setbacks)

    def _meet(self, reads: list[Read], fill: Fill, now: float) -> Job | None:
        needed = {i for read in reads for i in (read.first, read.last) if fill.chunks[i] == MISSING}
        oldest, weight = reads[0], self._weight(fill.spec.size)
        start = oldest.first if oldest.first in needed else oldest.last
        keeps = self._has_room(fill, len(needed), False)
        if keeps is None or not (lane := self._lane_for(fill, start, weight, now, keeps)):
            return None
        if fill.table is None and not (keeps and self._may_go_beside_table(fill, lane)):
            return None
        # Spread what is waited for over the free connections, since each is slow on its own.
        free = fill.width or max(int(lane.limit - lane.load), self._tunables.spare)
        free = max(int(free / lane.long_job_weight), 1)
        longest = lane.pace.job_chunks if fill.table else 1
        length, end = min(-(-len(needed) * len(self._waited_for) // free), longest), start + 1
        if keeps:
            while end - start < length and end in needed:
                end += 1
            self._jumped_at = now if fill.evidence.wants_all else self._jumped_at
        else:
            # Nothing is kept, so one job must cover all of each read, and neighbours overlap.
            start, end = oldest.first, oldest.last + 1
            for read in sorted(reads, key=lambda read: read.offset):
                if start <= read.first <= end and read.last - start < longest:
                    end = max(end, read.last + 1)
        return Job(fill, lane, start, end, now, weight, is_ahead=False, keeps=keeps)

    def _may_go_ahead(self, lane: Lane, now: float) -> bool:
        width: float = lane.pace.width
        if now - self._jumped_at < self._tunables.jumping_seconds:
            width = min(width, lane.limit * 2 / 3)
        return lane.load_ahead < width and self.load < self._tunables.connections - 1

    def _ahead(self, now: float) -> Job | None:
        # In the middle of a load, most events find every source as busy as it may be.
        lanes = [lane for lane in self.lanes if self._turns and self._may_go_ahead(lane, now)]
        is_any_public = any(not lane.policy.is_private for lane in lanes)
        for snapshot, turn in list(self._turns.items()) if lanes else ():
            if not (is_any_public or turn.is_private):
                continue
            if job := self._first_of(turn.hot, now) or self._first_of(turn.cold, now):
                self._turns.move_to_end(snapshot)
                if job.fill in turn.hot:  # the blobs that are being read take turns too
                    turn.hot[job.fill] = turn.hot.pop(job.fill)
                return job
            if not (turn.hot or turn.cold):
                del self._turns[snapshot]
        return None

    def _first_of(self, queue: dict[Fill, None], now: float) -> Job | None:
        job, finished, blocked = None, [], 0
        for fill in queue:
            if (start := self._next_ahead(fill)) is None:
                finished.append(fill)
            elif (job := self._go_ahead(fill, start, now)) or (
                (blocked := blocked + 1) == self._tunables.scan
            ):
                break
        for fill in finished:
            del queue[fill]
        return job

    def _next_ahead(self, fill: Fill) -> int | None:
        """The next chunk to fetch ahead. None if there is none until something changes."""
        if fill.phase in (Phase.LOOKING, Phase.ENDED):
            return None
        if fill.chunks[TABLE] == MISSING:
            return TABLE if fill.wants_all else None
        if fill.table is None and not fill.evidence.is_hot:
            return None
        start = fill.chunks.find(MISSING, fill.evidence.cursor, TABLE)
        if start < 0 and fill.wants_all:
            start = fill.chunks.find(MISSING, 0, TABLE)
        allowed = fill.missing if fill.wants_all else fill.evidence.allowance(start)
        if start < 0 or not allowed or not self._has_room(fill, allowed, True):
            return None
        return start

    def _go_ahead(self, fill: Fill, start: int, now: float) -> Job | None:
        if start == TABLE:
            return self._table(fill, True, now)
        weight, evidence = self._weight(fill.spec.size), fill.evidence
        lane = self._lane_for(fill, start, weight, now)
        if lane is None or not self._may_go_ahead(lane, now):
            return None
        if fill.table is None and not self._may_go_beside_table(fill, lane):
            return None
        length = min(lane.pace.job_chunks if fill.table else 1, fill.spec.chunks - start)
        if not fill.wants_all:
            length = min(length, evidence.allowance(start))
        if evidence.is_hot and start >= evidence.reader_at:
            # With jobs that do little but wait, fetching would never get ahead of the reader.
            least = lane.pace.wait_chunks if evidence.wants_all else 1
            lead = int((start - evidence.reader_at) * lane.long_job_weight)
            length = min(length, least + lead // self._tunables.lead_a_chunk)
        if length > 2:  # shorter jobs near the end, so that the last ones finish together
            width = math.ceil(lane.pace.width / lane.long_job_weight)
            length = min(length, max(-(-self._left(enough=length * width) // width), 2))
        end = start + 1
        while end - start < length and fill.chunks[end] == MISSING:
            end += 1
        evidence.spend(end - start)
        return Job(fill, lane, start, end, now, weight, is_ahead=True, keeps=True)

    def _left(self, enough: int) -> int:
        """About how many chunks are still to come, counted only as far as `enough`."""
        count = 0
        for turn in self._turns.values():
            for fill in itertools.chain(turn.hot, turn.cold):
                if (count := count + fill.missing + len(fill.claims)) >= enough:
                    return count
        return count
