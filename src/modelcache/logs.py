"""The log of a long-running command: one record a line on stderr, as text or as JSON.

The keeper uses this too, so it imports only the standard library. A command's choice is put in the
environment, where every process that it starts finds it.
"""

import json
import logging
import os
from datetime import UTC, datetime

_LEVEL_VARIABLE, _FORMAT_VARIABLE = "MODELCACHE_LOG_LEVEL", "MODELCACHE_LOG_FORMAT"


def _time_of(record: logging.LogRecord) -> str:
    moment = datetime.fromtimestamp(record.created, UTC)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        # A message may quote a name from a store, which must not be able to forge a line.
        text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in record.message)
        return f"{_time_of(record)} {record.levelname} modelcache: {text}"


class _Json(logging.Formatter):
    """Adds the keys of a record's `fields`, which a caller gives as `extra={"fields": ...}`."""

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": _time_of(record),
            "level": record.levelname.lower(),
            "logger": record.name,
            "pid": record.process,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


def start_plain() -> None:
    """Give a short command's warnings no more than a prefix, unless a log has been started."""
    logging.basicConfig(format="modelcache: %(message)s")


def start(level: str | None = None, format: str | None = None) -> None:
    """What is not given is inherited from the process that started this one."""
    level = os.environ[_LEVEL_VARIABLE] = level or os.environ.get(_LEVEL_VARIABLE) or "info"
    format = os.environ[_FORMAT_VARIABLE] = format or os.environ.get(_FORMAT_VARIABLE) or "text"
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if format == "json" else _Text())
    number = logging.getLevelNamesMapping()[level.upper()]
    # Libraries stay at warnings, since their debug records hold signed requests.
    logging.basicConfig(handlers=[handler], level=max(number, logging.WARNING), force=True)
    logging.getLogger("modelcache").setLevel(number)
    logging.captureWarnings(True)
