"""The commands that work on a store, with no mount."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import click

from modelcache.cli.options import ORIGIN, emit, json_option, with_settings
from modelcache.settings import Settings, format_size

if TYPE_CHECKING:
    from modelcache.publish.job import Job
    from modelcache.sources import Store


def _open(settings: Settings, location: str | None = None) -> "Store":
    from modelcache.sources import open_store

    return open_store(settings.origin if location is None else location, settings.endpoint_url)


@contextmanager
def _job(label: str) -> Iterator["Job"]:
    """A job with a progress bar on a terminal. SIGTERM tidies up as Ctrl-C does."""
    from modelcache.publish.job import Job

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if not sys.stderr.isatty():
        yield Job()
        return
    from tqdm import tqdm

    with tqdm(desc=label, unit="B", unit_scale=True, unit_divisor=1024, leave=False) as bar:

        def show(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        yield Job(show)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


@click.command()
@click.argument("source", metavar="DIR|hf://org/name[@rev]")
@click.argument("ref", required=False)
@click.option("--include", metavar="GLOB", multiple=True, help="Only these files; repeatable.")
@click.option("--exclude", metavar="GLOB", multiple=True, help="Not these files; repeatable.")
@click.option("--move", is_flag=True, help="Let an existing tag point at other content.")
@click.option("--repair", is_flag=True, help="Re-hash the stored blobs and replace bad ones.")
@json_option
@with_settings(*ORIGIN)
def publish(
    settings: Settings,
    source: str,
    ref: str | None,
    include: tuple[str, ...],
    exclude: tuple[str, ...],
    move: bool,
    repair: bool,
    as_json: bool,
) -> None:
    """Add a directory or a Hub repo to the origin, as org/name[:tag]."""
    from modelcache.publish import publishing
    from modelcache.publish.selection import Selection

    with _job("publish") as job:
        selection = Selection(include, exclude)
        done = publishing.publish(
            _open(settings), source, ref, selection, move=move, repair=repair, job=job
        )
    repaired = f", {_count(done.repaired_blobs, 'blob')} repaired" * repair
    emit(
        as_json,
        done,
        f"published {' and '.join([done.ref, *done.aliases])}: {_count(done.files, 'file')}, "
        f"{format_size(done.bytes)} ({format_size(done.uploaded_bytes)} uploaded{repaired})\n"
        f"snapshot {done.snapshot}",
    )
