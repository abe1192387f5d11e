"""For failures that are worth a line in the log and no more."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from modelcache.errors import ModelcacheError


@contextmanager
def warn_on_failure(log: logging.Logger, what: str) -> Iterator[None]:
    try:
        yield
    except ModelcacheError as error:
        log.warning("%s: %s", what, error)
