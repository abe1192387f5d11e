"""The commands that work on a store, with no mount."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import click

from modelcache.cli.options import ORIGIN, duration, emit, json_option, with_settings
from modelcache.cli.progress import progress_bar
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
    with progress_bar(label) as show:
        yield Job(show)


def _printable(lines: list[str]) -> str:
    """Names found in a store need not be UTF-8."""
    return "\n".join(lines).encode(errors="backslashreplace").decode()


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


@click.command("import")
@click.argument("location")
@click.option(
    "--settle",
    type=duration,
    metavar="TIME",
    default="5m",
    show_default=True,
    help="How long a snapshot with no trees/ list must have been at rest.",
)
@click.option("--filtered", is_flag=True, help="The cache was downloaded with a filter.")
@click.option("--move", is_flag=True, help="Replace tags and commits that came from elsewhere.")
@click.option("--repair", is_flag=True, help="Re-hash the stored blobs and replace bad ones.")
@json_option
@with_settings(*ORIGIN)
def import_(
    settings: Settings,
    location: str,
    settle: float,
    filtered: bool,
    move: bool,
    repair: bool,
    as_json: bool,
) -> int:
    """Add every repo of a Hugging Face cache, on disk or in a bucket, to the origin."""
    from modelcache.publish.cache_tree import CacheTree
    from modelcache.publish.importing import Options, import_cache

    with _job("import") as job:
        tree = CacheTree(location, settings.endpoint_url)
        done = import_cache(_open(settings), tree, Options(settle, filtered, move, repair), job)
    lines = [f"imported {a.repo}@{a.commit} {' '.join(a.tags)}".rstrip() for a in done.imported]
    lines += [f"left out {left.name}: {left.reason}" for left in done.incomplete]
    lines += [f"FAILED {left.name}: {left.reason}" for left in done.failed]
    lines.append(
        f"{len(done.imported)} imported, {len(done.unchanged)} unchanged, "
        f"{len(done.incomplete)} incomplete, {len(done.failed)} failed; "
        f"{format_size(done.uploaded_bytes)} uploaded"
    )
    emit(as_json, done, _printable(lines))
    return int(bool(done.failed))


@click.command()
@click.argument("location", required=False)
@click.option("--delete-bad", is_flag=True, help="Delete bad blobs from a volume or a cache.")
@json_option
@with_settings(*ORIGIN)
def verify(settings: Settings, location: str | None, delete_bad: bool, as_json: bool) -> int:
    """Re-hash a store: the origin, or the volume or cache directory in LOCATION."""
    from modelcache.publish import verification

    with _job("verify") as job:
        done = verification.verify(_open(settings, location), delete_bad=delete_bad, job=job)
    lines = []
    for found in done.problems:
        lines.append(f"{found.key}: {found.problem}{'; deleted' * found.deleted}")
        lines += [f"  used by {user}" for user in found.used_by]
    fix = "publish the models again with --repair" if done.role == "origin" else "see --delete-bad"
    verdict = _count(len(done.problems), "problem") + f"; {fix}" * (not delete_bad)
    lines.append(
        f"{_count(done.blobs, 'blob')} ({format_size(done.bytes)}) and "
        f"{_count(done.snapshots, 'snapshot')}: {'all good' if done.ok else verdict}"
    )
    emit(as_json, done, _printable(lines))
    return int(not done.ok)


@click.command()
@click.argument("ref")
@json_option
@with_settings(*ORIGIN)
def rm(settings: Settings, ref: str, as_json: bool) -> None:
    """Remove a tag, or every name of a snapshot id. gc frees the space 7 days later."""
    from modelcache.publish.removal import remove
    from modelcache.snapshot.refs import parse_target

    done = remove(_open(settings), parse_target(ref))
    lines = [f"removed {name}" for name in done.removed]
    lines += [f"retired snapshot {snapshot}" for snapshot in done.retired]
    lines += [f"{name} has no tag and stays; rm takes it too" for name in done.untagged_commits]
    emit(as_json, done, "\n".join(lines))


@click.command()
@click.argument("location", required=False)
@click.option("--dry-run", "-n", is_flag=True, help="Say what would go, and delete nothing.")
@click.option(
    "--keep-retired",
    type=duration,
    metavar="TIME",
    default="7d",
    show_default=True,
    help="How long nodes may go on reading a snapshot that has lost its name.",
)
@click.option(
    "--wait",
    type=duration,
    metavar="TIME",
    default="1m",
    show_default=True,
    help="How long to wait for a running publish or import.",
)
@click.option("--unlisted", is_flag=True, help="On a volume, take other programs' blobs too.")
@json_option
@with_settings(*ORIGIN)
def gc(
    settings: Settings,
    location: str | None,
    dry_run: bool,
    keep_retired: float,
    wait: float,
    unlisted: bool,
    as_json: bool,
) -> None:
    """Delete what nothing needs from one store: the origin, or the one in LOCATION."""
    from modelcache.publish.collection import collect

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    store = _open(settings, location)
    done = collect(store, keep_seconds=keep_retired, unlisted=unlisted, dry_run=dry_run, wait=wait)
    lines = [
        f"{'would delete' if dry_run else 'deleted'} {_count(len(done.snapshots), 'snapshot')}, "
        f"{_count(done.blobs, 'blob')} and {_count(done.temporary_files, 'temporary file')} "
        f"({format_size(done.bytes)}) from {store.location}",
        f"kept {_count(done.kept_snapshots, 'snapshot')}, {done.retired_snapshots} of them retired",
    ]
    if done.unlisted_blobs:
        lines.append(f"left {_count(done.unlisted_blobs, 'blob')} of no manifest; see --unlisted")
    emit(as_json, done, "\n".join(lines))
