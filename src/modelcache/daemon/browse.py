"""`ls`: through the mount if there is one, and else straight from the origin and the cache."""

import functools
import os
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Literal

import msgspec

from modelcache.daemon.client import Client, Json, NoMount
from modelcache.settings import Settings
from modelcache.snapshot.refs import Ref, parse_target, split_ref
lazy from modelcache import logs
lazy from modelcache.catalog.pins import Pins
lazy from modelcache.daemon import listing
lazy from modelcache.daemon.node import Node
lazy from modelcache.daemon.standalone import Standalone, standalone

Subject = Literal["refs", "tags", "files"]


def subject_of(ref: str | None) -> Subject:
    """A repo's name stands for its tags, and any name of one snapshot for its files."""
    if ref is None:
        return "refs"
    return "tags" if isinstance(parse_target(ref), Ref) and split_ref(ref)[1] is None else "files"


def ask_mount[T](settings: Settings, ask: Callable[[Client], T]) -> T | None:
    """None if the settings name an origin that no mount serves."""
    client = Client(settings.run_dir)
    origin_is_given = settings.origin != Settings().origin
    try:
        if not origin_is_given or client.status()["origin"] == settings.origin:
            return ask(client)
    except NoMount:
        if not (origin_is_given or os.path.exists(settings.origin)):
            raise
    return None


@contextmanager
def browser(settings: Settings) -> Iterator[Callable[[str | None], list[Json]]]:
    """Gives a function from a name, or from None for all refs, to the rows of its listing."""
    with ExitStack() as stack:

        @functools.cache
        def own_node() -> Standalone:
            logs.start_plain()
            return stack.enter_context(standalone(settings))

        def browse(ref: str | None) -> list[Json]:
            rows = ask_mount(settings, lambda client: _rows_of_mount(client, ref))
            if rows is None:
                running = own_node()
                rows = running.call(lambda: _rows(running.node, ref))
            return rows

        yield browse


def _rows_of_mount(client: Client, ref: str | None) -> list[Json]:
    if ref is None:
        return client.refs()
    return client.tags(ref) if subject_of(ref) == "tags" else client.files(ref)


async def _rows(node: Node, ref: str | None) -> list[Json]:
    pages: AsyncIterator[Sequence[object]]
    pinned = {pin.snapshot for pin in Pins(node.settings.state_path).all()}
    if ref is None:
        pages = listing.refs(node, pinned)
    elif subject_of(ref) == "tags":
        pages = listing.tags(node, Ref.parse(ref).repo, pinned)
    else:
        index = await node.catalog.in_time(lambda: node.catalog.resolve(parse_target(ref)))
        pages = listing.files(node, index)
    return [msgspec.to_builtins(row) async for page in pages for row in page]
