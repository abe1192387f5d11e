"""The command for hosts that forbid FUSE."""

import os
import signal

import click

from modelcache.cli.options import CACHE, CACHE_TUNING, json_option, with_settings
from modelcache.cli.progress import progress_bar
from modelcache.cli.several import for_each, refs_argument
from modelcache.settings import Settings, format_size
lazy from modelcache.daemon import standalone
lazy from modelcache.snapshot.refs import parse_target


@click.command()
@refs_argument()
@click.option("--to", required=True, metavar="DIR", help="A directory that is absent or empty.")
@json_option
@with_settings(*CACHE, *CACHE_TUNING)
def pull(settings: Settings, refs: tuple[str, ...], to: str, as_json: bool) -> int:
    """Write a ref as plain, verified files, which appear all at once. This needs no mount.

    Several refs each get a directory under DIR, named as in the mount: models/org/name/tag.

    \b
    Example:
      modelcache pull acme/chat:prod --to /models/chat --origin s3://models
    """

    def write(ref: str) -> tuple[object, str]:
        target = parse_target(ref)
        below = f"snapshots/{target}" if isinstance(target, str) else target.path
        directory = to if len(refs) == 1 else os.path.join(to, below)
        with progress_bar("pull") as progress:
            done = standalone.pull(settings, ref, directory, progress)
        return done, (
            f"{done.ref} is in {done.path}: {format_size(done.bytes)} "
            f"({format_size(done.network_bytes)} from origins, "
            f"{format_size(done.volume_bytes)} from volumes)"
        )

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    return for_each(refs, as_json, write)
