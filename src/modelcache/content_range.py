"""The `Content-Range` header, by which a partial answer says which bytes it holds."""

import re
from collections.abc import Mapping
from typing import NamedTuple

_FORMAT = re.compile(r"bytes (\d{1,19})-(\d{1,19})/(?:(\d{1,19})|\*)", re.ASCII | re.IGNORECASE)


class ContentRange(NamedTuple):
    start: int
    end: int
    """This is one past the last byte."""
    size: int | None
    """The size of the whole object, if the server knows it."""


def parse_content_range(header: str) -> ContentRange | None:
    """None if the header is malformed."""
    if not (match := _FORMAT.fullmatch(header.strip())):
        return None
    return ContentRange(int(match[1]), int(match[2]) + 1, int(match[3]) if match[3] else None)


def start_and_size(status: int, headers: Mapping[str, str]) -> tuple[int | None, int | None]:
    """Where a body starts in its object, and the object's size, as far as a good answer says."""
    if status == 206:
        held = parse_content_range(headers.get("content-range", ""))
        return (held.start, held.size) if held else (None, None)
    # This is the whole object, which a proxy may send even when a range was asked for.
    size = headers.get("content-length", "")
    return 0, int(size) if size.isdecimal() else None
