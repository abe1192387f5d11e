"""The commands that talk to a running mount."""

import click
import msgspec

from modelcache.cli import screens
from modelcache.cli.options import ORIGIN, duration, emit, json_option, with_settings
from modelcache.cli.progress import progress_bar
from modelcache.daemon.client import Client
from modelcache.daemon.messages import DEFAULT_OWNER
from modelcache.errors import Conflict
from modelcache.settings import Settings, format_size, normalise_location

_of_a_mount = with_settings("run_dir")
_ref = click.argument("ref")
_owner = click.option(
    "--owner", default=DEFAULT_OWNER, show_default=True, metavar="NAME", help="Whose pin it is."
)


@click.command()
@json_option
@_of_a_mount
def status(settings: Settings, as_json: bool) -> int:
    """Show the mount's health, memory, cache, sources and pins."""
    found = Client(settings.run_dir).status()
    emit(as_json, found, screens.status_screen(found))
    return 0 if found["healthy"] else 1


@click.command()
@click.argument("ref", required=False)
@json_option
@with_settings("run_dir", *ORIGIN, "cache_dir", "state_dir")
def ls(settings: Settings, ref: str | None, as_json: bool) -> None:
    """List the refs, or one ref's files, and how much is local. This needs no mount."""
    from modelcache.daemon.browse import browse

    rows = browse(settings, ref)
    screen = screens.refs_screen if ref is None else screens.files_screen
    emit(as_json, rows, "" if as_json else screen(rows))


@click.command()
@_ref
@json_option
@_of_a_mount
def path(settings: Settings, ref: str, as_json: bool) -> None:
    """Print the immutable directory that a ref names now."""
    found = Client(settings.run_dir).resolve(ref)
    emit(as_json, found, found["path"])


@click.command()
@_ref
@json_option
@_of_a_mount
def prefetch(settings: Settings, ref: str, as_json: bool) -> None:
    """Make all of a ref local. It can be evicted later."""
    with progress_bar("prefetch") as progress:
        done = Client(settings.run_dir).prefetch(ref, progress)
    emit(as_json, done, f"{done['ref']} is local: {format_size(done['total_bytes'])}")


@click.command()
@_ref
@_owner
@click.option("--expires-in", type=duration, metavar="TIME", help="Like 90s or 7d [never].")
@click.option("--no-wait", is_flag=True, help="Return once pinned, and fill in the background.")
@json_option
@_of_a_mount
def pin(
    settings: Settings, ref: str, owner: str, expires_in: float | None, no_wait: bool, as_json: bool
) -> None:
    """Make all of a ref local, and keep it from eviction."""
    with progress_bar("pin") as progress:
        done = Client(settings.run_dir).pin(ref, owner, expires_in, not no_wait, progress)
    sizes = f"{format_size(done['local_bytes'])} of {format_size(done['total_bytes'])} is local"
    emit(as_json, done, f"pinned {done['ref']} for {owner}: {sizes}")


@click.command()
@_ref
@_owner
@json_option
@_of_a_mount
def unpin(settings: Settings, ref: str, owner: str, as_json: bool) -> None:
    """Remove one owner's pin. The files stay until they are evicted."""
    done = Client(settings.run_dir).unpin(ref, owner)
    name, others = done["ref"], ", ".join(map(repr, done["other_owners"]))
    if others and not done["removed"]:
        raise Conflict(f"{name} is pinned by {others}, not by {owner!r}; give that --owner")
    text = f"unpinned {name}" if done["removed"] else f"{name} was not pinned"
    emit(as_json, done, text + f"; it is still pinned by {others}" * bool(others))


@click.command()
@_ref
@json_option
@_of_a_mount
def evict(settings: Settings, ref: str, as_json: bool) -> None:
    """Drop a ref's files from the cache, except those that are open or pinned."""
    done = Client(settings.run_dir).evict(ref)
    kept = f"; {format_size(done['local_bytes'])} is in use and stays" * bool(done["local_bytes"])
    emit(as_json, done, f"evicted {done['ref']}: {format_size(done['freed_bytes'])} freed{kept}")


@click.command()
@click.option("--json", is_flag=True, expose_value=False, help="The output is always JSON.")
@_of_a_mount
def events(settings: Settings) -> None:
    """Follow fills and evictions, as JSON lines."""
    for event in Client(settings.run_dir).events():
        click.echo(msgspec.json.encode(event))


@click.group()
def source() -> None:
    """Change the sources of a running mount."""


@source.command("add")
@click.argument("location")
@click.option(
    "--kind", type=click.Choice(["volume", "origin"]), default="volume", show_default=True
)
@json_option
@_of_a_mount
def add_source(settings: Settings, location: str, kind: str, as_json: bool) -> None:
    """Start reading from a volume or an origin."""
    added = Client(settings.run_dir).add_source(normalise_location(location), kind)
    emit(as_json, added, screens.sources_screen([added]))


@source.command("remove")
@click.argument("id", type=int)
@click.option(
    "--timeout",
    type=duration,
    default="30s",
    show_default=True,
    metavar="TIME",
    help="How long to wait for what is in flight.",
)
@json_option
@_of_a_mount
def remove_source(settings: Settings, id: int, timeout: float, as_json: bool) -> None:
    """Drain a source and detach it."""
    emit(as_json, Client(settings.run_dir).remove_source(id, timeout), f"source {id} is removed")


@source.command("list")
@json_option
@_of_a_mount
def list_sources(settings: Settings, as_json: bool) -> None:
    """List the sources, in id order."""
    sources = Client(settings.run_dir).status()["sources"]
    emit(as_json, sources, screens.sources_screen(sources))
