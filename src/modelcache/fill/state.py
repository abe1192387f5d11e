"""The planner's records. Only `planner` and `backlog` change them."""

import enum
import itertools
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from modelcache.cas.tables import Table
from modelcache.errors import ModelcacheError
from modelcache.fill.evidence import Evidence
from modelcache.fill.pace import Pace
from modelcache.snapshot.digests import CHUNK_SIZE, BlobSpec
from modelcache.sources.source import Ask, Policy

MISSING, CLAIMED, STORED = 0, 1, 2
TABLE = -1
"""The index under which a blob's chunk table is fetched, like one more chunk."""

Answer = Callable[[memoryview | ModelcacheError | None], None]
"""Gets the bytes, which are valid during the call only, or the reason that there are none. None
means that a fetcher has answered the kernel itself."""

_serials = itertools.count(1)


class SnapshotFile(NamedTuple):
    """A blob, and the place where someone found it. The same blob may lie in other places too."""

    spec: BlobSpec
    snapshot: str = ""
    path: str = ""
    object: str | None = None
    """Where the bytes of an adopted file are."""
    private: bool = False


class Read:
    """One request for at most a chunk's worth of bytes, so it touches one chunk or two."""

    __slots__ = (
        *("answer", "file", "first", "job", "last", "length", "misses", "offset"),
        *("table", "unique", "waiting_since", "was_promised"),
    )

    def __init__(
        self, file: SnapshotFile, offset: int, length: int, answer: Answer, unique: int = 0
    ) -> None:
        self.file = file
        self.offset = offset
        self.length = length
        self.answer = answer
        self.unique = unique
        """The kernel's number for the request, if a fetcher may answer it, and else 0."""
        self.first = offset // CHUNK_SIZE
        self.last = (offset + length - 1) // CHUNK_SIZE
        self.job: Job | None = None
        """The job that has been asked to answer it."""
        self.table: Table | None = None
        self.was_promised = False
        """Whether it was last sent to the cache because its chunks were known to be there."""
        self.misses = 0
        self.waiting_since: float | None = None


class Errand(Read):
    """A peer's wait for one chunk to be stored. It reads a single byte, which proves that it is."""

    __slots__ = ("is_urgent",)

    def __init__(self, file: SnapshotFile, chunk: int, answer: Answer, is_urgent: bool) -> None:
        super().__init__(file, chunk * CHUNK_SIZE, 1, answer)
        self.is_urgent = is_urgent
        """Whether a reader on some node waits for it."""


@dataclass(eq=False, slots=True)
class Lane:
    """What the planner knows of one source."""

    policy: Policy
    pace: Pace
    limit: float = 0
    load: float = 0
    """The weight of its jobs, which never passes `limit`."""
    load_ahead: float = 0
    """The part of that which no reader waits for."""
    socket_bytes: int | None = None
    """The receive buffer that its path calls for, once that is known."""
    long_job_weight: float = 1
    """What a job that can fill such a buffer counts as, in connections."""
    stuck: set[Job] = field(default_factory=set)
    """While it has any such job, the source gets no more."""

    def weight_of_long_job(self, keeps: bool) -> float:
        """One that keeps nothing holds a second chunk, for the read that spans the two."""
        return self.long_job_weight + (not keeps)


@dataclass(eq=False, slots=True)
class Job:
    """Consecutive chunks of one blob, fetched by one request."""

    fill: Fill
    lane: Lane
    start: int
    end: int
    started_at: float
    weight: float
    is_ahead: bool
    """Whether it was started with no reader waiting."""
    keeps: bool
    """Whether its chunks go to disk. If not, it claims none, and only answers its `reads`."""
    id: int = field(default_factory=_serials.__next__)
    reads: list[Read] = field(default_factory=list)
    landed: set[int] = field(default_factory=set)
    first_landed_at: float = 0
    progress_at: float = 0
    superseded: bool = False
    """Its claims have gone to other jobs, though it may still deliver the chunk that it is on."""
    cancelled: bool = False
    ask: Ask | None = None
    """Set if it goes to a peer."""

    @property
    def next(self) -> int:
        """The first chunk that it has not delivered."""
        return next((i for i in range(self.start, self.end) if i not in self.landed), self.end)


class Setback(NamedTuple):
    """How a source last failed for one blob."""

    error: ModelcacheError
    until: float
    failures: int


class Phase(enum.Enum):
    LOOKING = enum.auto()
    """The disk has not yet said what it holds."""
    FILLING = enum.auto()
    DAMAGED = enum.auto()
    """The blob has its final name and a bad chunk. It is kept until a good copy turns up."""
    ENDED = enum.auto()
    """The planner has let go of it, and only waits for its last jobs."""


@dataclass(eq=False, slots=True)
class Room:
    """What the cache's disk has granted one blob, in chunks."""

    granted: int = 0
    asked_at: float | None = None
    """Set while an answer is awaited."""
    refused: int = 0
    """The amount that was last refused, which stands until `refused_until`."""
    refused_until: float = 0
    is_named: bool = False


@dataclass(eq=False, slots=True)
class Fill:
    """A blob that someone wants and that the cache may not have whole."""

    file: SnapshotFile
    chunks: bytearray
    """The state of each chunk, and then of the table."""
    evidence: Evidence
    progress_at: float
    phase: Phase = Phase.LOOKING
    table: Table | None = None
    wants_table: bool = False
    missing: int = 0
    """How many chunks are `MISSING`."""
    claims: dict[int, Job] = field(default_factory=dict)
    """The job of each chunk that is `CLAIMED`."""
    bad: set[int] = field(default_factory=set)
    """Chunks that seem to be on disk, and failed their check."""
    room: Room = field(default_factory=Room)
    jobs: dict[Job, None] = field(default_factory=dict)
    reads: dict[Read, None] = field(default_factory=dict)
    """Those that wait, oldest first."""
    owners: set[Hashable] = field(default_factory=set)
    """Who has asked for all of it."""

    setbacks: dict[tuple[int, bool], Setback] = field(default_factory=dict)
    """By source, and by whether it was the table that failed."""
    mismatches: Counter[tuple[int, int]] = field(default_factory=Counter)
    """How many wrong copies have come in a row, by source and chunk."""
    width: int | None = None
    """A limit on its jobs, after a source asked us to slow down."""
    timed_out_at: float | None = None
    has_stored: bool = False
    """Whether a job of its own has stored a chunk."""
    copy_to_volumes: bool = False
    repair: set[int] = field(default_factory=set)
    """The sources whose copy is damaged."""

    @property
    def spec(self) -> BlobSpec:
        return self.file.spec

    @property
    def wants_all(self) -> bool:
        return bool(self.owners) or self.evidence.wants_all

    @property
    def is_at_its_width(self) -> bool:
        """Superseded jobs do not count, or one that crawls would keep its rival from starting."""
        return self.width is not None and sum(not j.superseded for j in self.jobs) >= self.width

    def mark(self, index: int, state: int, job: Job | None = None) -> None:
        if index != TABLE:
            self.missing += (state == MISSING) - (self.chunks[index] == MISSING)
        self.chunks[index] = state
        if job:
            self.claims[index] = job
        else:
            self.claims.pop(index, None)

    def holds(self, read: Read) -> bool:
        chunks = self.chunks
        return chunks[read.first] == chunks[read.last] == chunks[TABLE] == STORED

    def lacks_a_job_for(self, read: Read) -> bool:
        return read.job is None and MISSING in (self.chunks[read.first], self.chunks[read.last])
