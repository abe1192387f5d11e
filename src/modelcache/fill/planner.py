"""Decides what to fetch, from where and when, and what becomes of every read.

Many readers, prefetches and failing sources meet here, and mistakes among them are hard to find by
running them. So the planner has no thread, lock, clock or I/O. It is told of one event at a time,
and answers with actions for the driver to carry out. A test can take it through anything.

It keeps a `Fill` for each blob that is wanted and may be incomplete, and nothing for the others. A
read of a blob with no fill is simply sent to the cache, and comes back as `Missed` if need be.
"""

import random
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from cachetools import LRUCache

from modelcache.cas.tables import Table
from modelcache.errors import Corrupt, ModelcacheError, NoRoom, NotFound, Throttled, Unavailable
from modelcache.fill import protocol as p
from modelcache.fill.backlog import Backlog
from modelcache.fill.evidence import Evidence
from modelcache.fill.state import (
    CLAIMED,
    MISSING,
    STORED,
    TABLE,
    Fill,
    Job,
    Phase,
    Read,
    Room,
    Setback,
    SnapshotFile,
)
from modelcache.fill.statistics import Statistics
from modelcache.fill.tunables import Tunables
from modelcache.snapshot.digests import DIGEST_SIZE, BlobSpec


class Planner:
    def __init__(self, tunables: Tunables, statistics: Statistics, jitter: random.Random) -> None:
        self._tunables = tunables
        self._statistics = statistics
        self._jitter = jitter
        self.backlog = Backlog(tunables, self._has_room)
        self.active: dict[BlobSpec, Fill] = {}
        self._idle: OrderedDict[BlobSpec, Fill] = OrderedDict()
        self._refused: LRUCache[BlobSpec, ModelcacheError] = LRUCache(1024)
        self._now = self._progress_at = 0.0
        self._actions: list[p.Action] = []
        self._out_of_room: list[Fill] = []
        self._handlers: dict[type, Callable[[Any], None]] = {
            p.Asked: self._asked,
            p.Missed: self._missed,
            p.Opened: self._opened,
            p.Wanted: self._wanted,
            p.Unwanted: self._unwanted,
            p.Prepared: self._prepared,
            p.Arrived: self._arrived,
            p.TableArrived: self._table_arrived,
            p.JobEnded: self._job_ended,
            p.Evicted: self._evicted,
            p.Refused: self._refuse,
            p.SourcesChanged: lambda event: self.backlog.use_sources(event.policies),
            p.Tick: self._tick,
        }

    def step(self, event: p.Event, now: float) -> list[p.Action]:
        self._now, self._actions = now, []
        self._handlers[type(event)](event)
        while job := self.backlog.next_job(now):
            for read in job.fill.reads:
                if read.job is None and job.start <= read.first and read.last < job.end:
                    self._entrust(read, job)
            self._actions.append(p.Start(job))
        while self._out_of_room:
            spec = (fill := self._out_of_room.pop()).spec
            error = NoRoom(f"the cache has no room for blob {spec.blob} of {spec.size} bytes")
            self._settle(fill, error)
        return self._actions

    # Readers and owners

    def _fill_for(self, file: SnapshotFile) -> Fill:
        spec = file.spec
        if fill := self.active.get(spec):
            return fill
        if fill := self._idle.pop(spec, None):
            fill.file, fill.progress_at = file, self._now
        else:
            evidence = Evidence(file.path, spec.size, self._tunables)
            fill = Fill(file, bytearray(spec.chunks + 1), evidence, self._now, missing=spec.chunks)
            if spec.table is None:
                self._take_table(fill, Table(bytes.fromhex(spec.blob), DIGEST_SIZE))
        self.active[spec] = fill
        return fill

    def _asked(self, event: p.Asked) -> None:
        read, spec = event.read, event.read.file.spec
        if self._refused and (error := self._refused.get(spec)):
            self._actions.append(p.Answered(read, error))
        elif spec in self.active or spec in self._idle:
            self._wait(self._fill_for(read.file), read, is_new=True)
        else:
            self._actions.append(p.ReadBack(read))

    def _wait(self, fill: Fill, read: Read, is_new: bool) -> None:
        evidence, tunables = fill.evidence, self._tunables
        if is_new:
            was_read_through = evidence.is_read_through
            evidence.note(read.offset, read.length)
            if evidence.is_read_through and not was_read_through:
                self._actions.append(p.ReadThrough(read.file))
        if fill.holds(read):
            self._read_back(fill, read)
        elif (
            fill.timed_out_at is not None
            and self._now - fill.timed_out_at < tunables.fail_fast_seconds
            and read.length <= tunables.page_bytes
        ):
            self._actions.append(p.Answered(read, self._timeout(fill)))
        else:
            fill.file, fill.reads[read] = read.file, None
            read.waiting_since = self._now if read.waiting_since is None else read.waiting_since
            if (job := fill.claims.get(read.first)) and self._entrust(read, job):
                self._actions.append(p.Attach(job, read))
        self._review(fill)

    def _entrust(self, read: Read, job: Job) -> bool:
        """A read of two chunks that are kept is read back, so that no buffer is held for it."""
        if read.unique and (read.first == read.last or not job.keeps):
            read.job = job
            job.reads.append(read)
        return read.job is job

    def _read_back(self, fill: Fill, read: Read) -> None:
        fill.reads.pop(read, None)
        read.job, read.table, read.was_promised = None, fill.table, True
        self._actions.append(p.ReadBack(read))

    def _missed(self, event: p.Missed) -> None:
        read, miss = event
        fill = self._fill_for(read.file)
        if read.was_promised:
            read.misses += 1
            for index in miss.bad_chunks or (read.first, read.last):
                if index not in fill.claims and index not in fill.bad:
                    self._statistics.corrupt_chunks += bool(miss.bad_chunks)
                    fill.bad.add(index)
                    fill.mark(index, MISSING)
            if read.misses >= self._tunables.misses_before_bypass:
                self._lose_room(fill)
            if miss.is_gone or (fill.room.is_named and fill.phase is Phase.FILLING):
                fill.phase = Phase.LOOKING
        self._wait(fill, read, is_new=not read.was_promised)

    def _opened(self, event: p.Opened) -> None:
        fill = self._fill_for(event.file)
        fill.wants_table = fill.table is None
        self._prepare(fill, 0)  # another process may have brought some of it
        self._review(fill)

    def _wanted(self, event: p.Wanted) -> None:
        if fill := self._idle.pop(event.file.spec, None):
            fill.phase = Phase.ENDED  # what it knows of the disk may be old
        fill = self._fill_for(event.file)
        fill.file = event.file
        if not (fill.owners or fill.reads):
            fill.progress_at = self._now
        fill.owners.add(event.owner)
        if error := self._refused.get(fill.spec):
            self._settle(fill, error)
        self._review(fill)

    def _unwanted(self, event: p.Unwanted) -> None:
        for fill in [fill for fill in self.active.values() if event.owner in fill.owners]:
            fill.owners.remove(event.owner)
            for job in fill.jobs if not (fill.wants_all or fill.reads) else ():
                self._cancel(job)
            self._review(fill)

    def _review(self, fill: Fill) -> None:
        """Move a blob on after any change: ask the disk, queue its work, or let it go."""
        if fill.phase is Phase.ENDED:
            return
        if fill.phase is Phase.LOOKING:
            self._prepare(fill, fill.spec.chunks if fill.owners else 0)
        elif not (fill.missing or fill.claims) and fill.table:
            for read in list(fill.reads):
                self._read_back(fill, read)
            self._actions.append(p.Settled(fill, fill.owners, None))
            self._end(fill)
            return
        self.backlog.consider(fill)

    def _end(self, fill: Fill) -> None:
        fill.phase = Phase.ENDED
        del self.active[fill.spec]
        for job in fill.jobs:
            if job.next < job.end:
                self._cancel(job)

    def _settle(self, fill: Fill, error: ModelcacheError) -> None:
        """Stop fetching ahead in a blob that cannot be completed now, and tell its owners."""
        owners, fill.owners, fill.wants_table = fill.owners, set(), False
        fill.evidence = Evidence(fill.file.path, fill.spec.size, self._tunables)
        self._actions.append(p.Settled(fill, owners, error))

    def _fail(self, fill: Fill, reads: list[Read], error: ModelcacheError) -> None:
        for read in reads:
            del fill.reads[read]
            self._actions.append(p.Answered(read, error))
        self._settle(fill, error)

    def _refuse(self, event: p.Refused) -> None:
        self._refused[event.spec] = event.error

    # The cache's disk

    def _prepare(self, fill: Fill, chunks: int, discard: bool = False) -> None:
        if fill.room.asked_at is None:
            fill.room.asked_at = self._now
            self._actions.append(p.Prepare(fill, chunks, fill.evidence.is_hot, discard))

    def _has_room(self, fill: Fill, more: int, is_ahead: bool) -> bool | None:
        room, total = fill.room, fill.spec.chunks
        needed = min(total - fill.missing + more, total)
        is_damaged = fill.phase is Phase.DAMAGED
        if needed <= room.granted and not is_damaged:
            return True
        # A little more than is needed, or a reader would wait for the disk at every step.
        asked = min(needed + needed // 4, total)
        is_refused = self._now < room.refused_until and asked >= room.refused
        if is_ahead and is_refused and fill.wants_all:
            self._out_of_room.append(fill)
        if is_refused or (is_damaged and not (is_ahead and fill.wants_all)):
            return False
        self._prepare(fill, asked, discard=is_damaged)
        return False if self._is_disk_late(room) else None

    def _is_disk_late(self, room: Room) -> bool:
        return (
            room.asked_at is not None and self._now - room.asked_at > self._tunables.disk_patience
        )

    def _lose_room(self, fill: Fill, refused: int = 0) -> None:
        fill.room.refused, fill.room.granted = refused, min(fill.room.granted, refused)
        fill.room.refused_until = self._now + self._tunables.no_room_seconds

    def _prepared(self, event: p.Prepared) -> None:
        fill = event.fill
        fill.room.asked_at = None
        if fill.phase is Phase.ENDED:
            return
        if event.was_absent and (fill.bad or STORED in fill.chunks[:TABLE] or fill.spec.table):
            fill.room = Room()
            fill.bad.clear()
            fill.chunks[:TABLE] = fill.chunks[:TABLE].replace(bytes([STORED]), bytes([MISSING]))
        fill.room.is_named = event.is_named
        for stretch in event.stored:
            fill.chunks[stretch.start : stretch.stop] = bytes([STORED]) * len(stretch)
        for index, job in list(fill.claims.items()):
            # A job that is still writing a chunk may be taken to have finished.
            if fill.chunks[index] == STORED and index not in fill.bad:
                del fill.claims[index]
            else:
                fill.mark(index, CLAIMED, job)
        for index in fill.bad - fill.claims.keys():
            fill.chunks[index] = MISSING
        fill.missing = fill.chunks.count(MISSING, 0, TABLE)
        fill.phase = Phase.DAMAGED if event.is_named and fill.bad else Phase.FILLING
        if event.asked and not event.is_granted:
            self._lose_room(fill, event.asked)
        elif self._now >= fill.room.refused_until or event.asked < fill.room.refused:
            fill.room.granted = max(fill.room.granted, event.asked)
        if event.table and not fill.table:
            self._take_table(fill, event.table)
        self._release_reads(fill)

    def _evicted(self, event: p.Evicted) -> None:
        for spec in [spec for spec in self._idle if spec.blob in event.blobs]:
            self._idle.pop(spec).phase = Phase.ENDED

    # Jobs

    def _take_table(self, fill: Fill, table: Table) -> None:
        fill.table, fill.wants_table = table, False
        fill.mark(TABLE, STORED)
        for job in fill.jobs:
            if job.start != TABLE:
                job.progress_at = self._now
                self._actions.append(p.SendDigests(job))

    def _release_reads(self, fill: Fill) -> None:
        for read in [read for read in fill.reads if fill.holds(read)]:
            self._read_back(fill, read)
        self._review(fill)

    def _note_progress(self, job: Job, index: int) -> None:
        fill = job.fill
        job.first_landed_at = job.first_landed_at if job.landed else self._now
        job.landed.add(index)
        job.progress_at = fill.progress_at = self._progress_at = self._now
        fill.timed_out_at = None
        fill.setbacks.pop((job.lane.policy.id, index == TABLE), None)
        fill.mismatches.pop((job.lane.policy.id, index), None)
        fill.copy_to_volumes |= job.lane.policy.is_remote

    def _table_arrived(self, event: p.TableArrived) -> None:
        fill = event.job.fill
        self._note_progress(event.job, TABLE)
        if not fill.table:
            self._take_table(fill, event.table)
        self._release_reads(fill)

    def _arrived(self, event: p.Arrived) -> None:
        job, index, stored, answered = event
        fill = job.fill
        self._note_progress(job, index)
        if stored:
            fill.mark(index, STORED)
            fill.bad.discard(index)
            fill.has_stored = True
        elif job.keeps:
            self._release(job)
            self._lose_room(fill)
            fill.phase = Phase.LOOKING if fill.phase is Phase.FILLING else fill.phase
        elif fill.phase is Phase.DAMAGED and index in fill.bad:
            fill.evidence.wants_all = True
        for read in job.reads:
            if read.last == index and read.unique in answered and read in fill.reads:
                del fill.reads[read]
                self._actions.append(p.Answered(read, None))
            elif read.last == index and read.job is job:
                read.job = None
        if job.superseded and job.keeps and job.next < job.end:
            self._cancel(job)
        self._release_reads(fill)

    def _release(self, job: Job) -> None:
        """Give up a job's claims and reads, so that other jobs can take them."""
        job.superseded = True
        for index in range(job.start, job.end):
            if job.fill.claims.get(index) is job:
                job.fill.mark(index, MISSING)
        for read in job.reads:
            read.job = None if read.job is job else read.job
        self.backlog.consider(job.fill)

    def _cancel(self, job: Job) -> None:
        if not job.cancelled:
            job.cancelled = True
            self._release(job)
            self._actions.append(p.Cancel(job))

    def _job_ended(self, event: p.JobEnded) -> None:
        job, error, round_trip = event
        if round_trip and not job.ask:
            self.backlog.note_path(job.lane, round_trip)
        fill, was_superseded = job.fill, job.superseded
        self.backlog.end(job)
        self._release(job)
        if error and not was_superseded and fill.phase is not Phase.ENDED:
            self._set_back(job, error)
        elif error is None and job.next == job.end:
            if (count := len(job.landed)) > 1 and job.lane.policy.can_race:
                between = (job.progress_at - job.first_landed_at) / (count - 1)
                job.lane.pace.observe(job.first_landed_at - job.started_at, between)
            if fill.width:
                fill.width = fill.width + 1 if fill.width < self._tunables.connections else None
        self._review(fill)

    def _set_back(self, job: Job, error: ModelcacheError) -> None:
        """Rest a source that has failed, and give up on a chunk that no source has."""
        fill, policy, index, tunables = job.fill, job.lane.policy, job.next, self._tunables
        key = policy.id, index == TABLE
        _, until, failures = fill.setbacks.get(key) or Setback(error, 0, 0)
        if isinstance(error, Corrupt):
            self._statistics.corrupt_chunks += 1
            fill.mismatches[policy.id, index] += 1
        if isinstance(error, Corrupt) and not policy.is_origin:
            fill.repair.add(policy.id)
            fill.evidence.wants_all = True  # only a whole copy can repair it
        elif isinstance(error, NotFound) and not policy.is_origin:
            until = self._now + tunables.absence_seconds
        elif self._now >= until:  # jobs that fail together count once
            pause = min(tunables.first_backoff * 2 ** min(failures, 10), tunables.longest_backoff)
            until, failures = self._now + pause * self._jitter.uniform(0.5, 1), failures + 1
            if isinstance(error, Throttled):
                fill.width = max((fill.width or len(fill.jobs) + 1) // 2, 1)
        fill.setbacks[key] = Setback(error, until, failures)
        route = self.backlog.route(fill)
        origins = [lane.policy.id for lane in route if lane.policy.is_origin]
        if not origins or not all(
            lane.stuck or self.backlog.has_given_up(fill, lane, index) for lane in route
        ):
            self._statistics.retries += not isinstance(error, NotFound)
            return
        if any(lane.stuck and lane.policy.is_origin for lane in route):
            return
        for origin in origins:  # so that the next read asks again
            error = (fill.setbacks.pop((origin, index == TABLE), None) or [error])[0]
            fill.mismatches.pop((origin, index), None)
        for other in fill.jobs if index == TABLE else ():
            self._cancel(other)
        self._fail(fill, [r for r in fill.reads if index in (TABLE, r.first, r.last)], error)

    # Time

    def _tick(self, _: p.Tick) -> None:
        tunables = self._tunables
        for job in list(self.backlog.jobs):
            self._rescue(job)
        for fill in list(self.active.values()):
            if fill.phase is Phase.LOOKING and fill.reads and self._is_disk_late(fill.room):
                fill.phase = Phase.FILLING
                self.backlog.consider(fill)
            if self._now - fill.progress_at >= tunables.read_timeout:
                self._expire(fill)
            is_wanted = fill.reads or fill.wants_all or fill.wants_table
            if not (is_wanted or fill.jobs) and fill.room.asked_at is None:
                self._idle[fill.spec], fill.progress_at = self.active.pop(fill.spec), self._now
                fill.evidence.forgo_allowance()
        while self._idle and (
            len(self._idle) > tunables.idle_blobs
            or self._now - next(iter(self._idle.values())).progress_at > tunables.idle_seconds
        ):
            self._idle.popitem(last=False)[1].phase = Phase.ENDED

    def _rescue(self, job: Job) -> None:
        """Start again what has stopped, without waiting for it to fail."""
        fill, lane, tunables = job.fill, job.lane, self._tunables
        silence = self._now - job.progress_at
        if job.start != TABLE and not fill.table:  # it is waiting for its digests
            # If no job fetches the table for long, this one may hold the connection that it needs.
            is_useful = (fill.reads or fill.wants_all) and silence <= tunables.hung_seconds
            if not (is_useful or TABLE in fill.claims):
                self._cancel(job)
        elif not lane.policy.can_race:
            if silence > tunables.hung_seconds:
                lane.stuck.add(job)
                self._cancel(job)
        elif job.superseded:
            if not self._may_still_win(job):
                self._cancel(job)
        elif silence > lane.pace.straggler_seconds:
            self._race(job, lateness=silence / lane.pace.straggler_seconds)

    def _may_still_win(self, job: Job) -> bool:
        fill = job.fill
        if not job.keeps:
            return any(read in fill.reads for read in job.reads)
        is_lacking = job.next < job.end and fill.chunks[job.next] != STORED
        return is_lacking and bool(fill.wants_all or fill.reads)

    def _race(self, job: Job, lateness: float) -> None:
        """The oldest job for a chunk is never cut off, so a link that is merely slow works."""
        fill, tunables, index = job.fill, self._tunables, job.next
        racing = [other for other in self.backlog.jobs if other.superseded]
        is_rival = any(other.fill is fill and other.next == index for other in racing)
        if any(index == TABLE or (index <= r.last and r.first < job.end) for r in fill.reads):
            is_late = not is_rival or lateness > tunables.rival_lateness
        else:
            is_late = fill.wants_all and lateness > tunables.unwaited_lateness
        if is_late and len(racing) < (tunables.spare if is_rival else tunables.spare // 2):
            self._statistics.retries += 1
            self._cancel(job) if is_rival else self._release(job)

    def _expire(self, fill: Fill) -> None:
        now, timeout = self._now, self._tunables.read_timeout
        if overdue := [r for r in fill.reads if now - (r.waiting_since or 0) >= timeout]:
            fill.timed_out_at = now
            self._fail(fill, overdue, self._timeout(fill))
        elif fill.wants_all or fill.wants_table:
            # A blob that only waits for its turn is not late, for as long as others get theirs.
            is_failing = any(isinstance(s.error, Unavailable) for s in fill.setbacks.values())
            if is_failing or now - self._progress_at >= timeout:
                self._settle(fill, self._timeout(fill))

    def _timeout(self, fill: Fill) -> Unavailable:
        faults = (s.error for s in fill.setbacks.values() if isinstance(s.error, Unavailable))
        cause = next(faults, "no source answers")
        return Unavailable(f"no progress for {self._tunables.read_timeout:g} s: {cause}")
