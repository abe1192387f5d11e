"""The one retry policy: statuses, resets, short bodies and stalls all back off alike."""

import random
import time
from collections.abc import Callable
from typing import TypeVar

from modelcache.errors import Denied, Unavailable

T = TypeVar("T")

CONNECT_SECONDS = 5
STALL_SECONDS = 15
ATTEMPTS = 10
MISMATCH_ATTEMPTS = 3
# Enough to pick up rotated keys; more only delays the message about wrong ones.
_DENIED_ATTEMPTS = 3


def backoff(failures: int) -> float:
    """Seconds to wait, with jitter so that a fleet does not return in step."""
    return random.uniform(0.5, 1) * min(0.05 * 2.0 ** min(failures, 10), 2)


def retrying(attempt: Callable[[], T]) -> T:
    """Call `attempt` until it stops raising `Unavailable`, or the attempts run out."""
    failures = 0
    while True:
        try:
            return attempt()
        except Unavailable as error:
            failures += 1
            if failures >= (_DENIED_ATTEMPTS if isinstance(error, Denied) else ATTEMPTS):
                raise
            time.sleep(backoff(failures))
