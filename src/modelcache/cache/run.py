"""What the scheduler hands a fetcher, and the two of them then share."""

import time

from modelcache.cache.blob import STORED, TABLE, Blob
from modelcache.sources.source import Source


class Run:
    """Consecutive chunks of one blob, fetched by one request."""

    def __init__(self, blob: Blob, start: int, end: int, speculative: bool) -> None:
        self.blob = blob
        self.start = self.next = start
        self.end = end
        self.speculative = speculative
        self.source: Source | None = None
        self.progress_at = time.monotonic()
        self.superseded = False
        """Its claims went to other runs. It may still deliver the chunk that it is on."""
        self.dropped = False
        """Superseded, and an older run is on the same chunk."""
        self.orphaned = False
        """Its thread is stuck in a filesystem, and has been replaced."""

    @property
    def may_still_win(self) -> bool:
        blob, index = self.blob, self.next
        lacking = blob.needs_table if index == TABLE else blob.chunks[index] != STORED
        return lacking and not self.dropped and (blob.wanted or bool(blob.waiters))
