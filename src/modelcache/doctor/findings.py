"""The result of one check."""

from typing import Literal

import msgspec


class Finding(msgspec.Struct, frozen=True):
    check: str
    level: Literal["ok", "warning", "failed"]
    text: str
    cause: str | None = None
    """A name that scripts can rely on, like `missing_tag`."""
    fix: str | None = None


def fine(check: str, text: str) -> Finding:
    return Finding(check, "ok", text)


def warning(check: str, cause: str, text: str, fix: str) -> Finding:
    return Finding(check, "warning", text, cause, fix)


def failure(check: str, cause: str, text: str, fix: str) -> Finding:
    return Finding(check, "failed", text, cause, fix)
