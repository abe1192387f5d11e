"""The command line of `scripts/benchmark`."""

import fcntl
import os
import signal
import sys
import time
import traceback
from contextlib import contextmanager
from pathlib import Path

import click

from benchmarks import report, results, tuning
from benchmarks.harness import Bench
from benchmarks.rows import ROWS
from support import REPO
from support.s3 import DUMMY_AWS, s3_server

_PATH = click.Path(path_type=Path, resolve_path=True)


@contextmanager
def _bench(work, **options):
    for name in [name for name in os.environ if name.startswith(("MODELCACHE_", "AWS_"))]:
        del os.environ[name]
    os.environ |= DUMMY_AWS
    (work / "scratch").mkdir(parents=True, exist_ok=True)
    with open(work / "lock", "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise click.ClickException(f"another benchmark is using {work}") from None
        with s3_server(work / "minio") as minio:
            yield Bench(work, minio, **options)


def _run_row(bench, name):
    print(f"{name}:")
    start = time.monotonic()
    result = results.RowResult(results.describe_machine(bench.work), results.describe_commit())
    try:
        for line in ROWS[name](bench):
            result.lines.append(line)
    except Exception as error:
        traceback.print_exc()
        result.error = f"{type(error).__name__}: {error}".splitlines()[0][:200]
    print(f"{name} took {time.monotonic() - start:.0f} s")
    return result


def _render(path):
    saved = results.load(path)
    if not saved:
        raise click.ClickException(f"{path} has no results; run some rows first")
    report.render({name: saved[name] for name in ROWS if name in saved}, REPO / "docs/benchmark.md")


@click.command(epilog=f"Rows: {', '.join(ROWS)}. Workloads: {', '.join(tuning.WORKLOADS)}.")
@click.argument("names", nargs=-1, metavar="[ROW... | render | tune-rclone [WORKLOAD...]]")
@click.option("--runs", type=click.IntRange(1), default=5, help="Samples of each contestant [5].")
@click.option("--only", type=click.Choice(["ours"]), help="Leave out the peers; nothing is saved.")
@click.option(
    "--scale",
    type=click.FloatRange(0, 1, min_open=True),
    default=1,
    help="Shrink the data to try a row out; nothing is saved.",
)
@click.option("--work", type=_PATH, default=REPO / ".tools/benchmark-data", help="Data directory.")
@click.option("--results", "path", type=_PATH, default=REPO / "docs/benchmark.json", help="JSON.")
def main(names, runs, only, scale, work, path):
    """Run the named rows, or all, and merge their figures into the results file.

    `render` writes that file's table and plot into docs/benchmark.md. `tune-rclone` searches for
    rclone's best flags.
    """
    if names == ("render",):
        return _render(path)
    is_tuning = names[:1] == ("tune-rclone",)
    names, known = (names[1:], tuning.WORKLOADS) if is_tuning else (names, ROWS)
    for name in set(names) - known.keys():
        raise click.UsageError(f"{name} is not one of {', '.join(known)}")
    measured = {}
    with _bench(work, runs=runs, only_ours=bool(only) and not is_tuning, scale=scale) as bench:
        for name in names or known:
            if is_tuning:
                tuning.tune(bench, name, save=scale == 1)
                continue
            measured[name] = _run_row(bench, name)
            if scale == 1 and not only:
                results.merge(path, name, measured[name])
    if measured:
        print(report.table(measured))
    sys.exit(any(result.error for result in measured.values()))


sys.stdout.reconfigure(line_buffering=True)
signal.signal(signal.SIGTERM, signal.default_int_handler)  # unwind, so that all is unmounted
if __name__ == "__main__":
    main(prog_name="scripts/benchmark")
