"""`ls`: through the mount if there is one, and else straight from the origin and the cache."""

import os
from contextlib import closing

import msgspec

from modelcache.daemon.client import Client, Json, NoMount
from modelcache.settings import Settings


def browse(settings: Settings, ref: str | None) -> list[Json]:
    client = Client(settings.run_dir)
    origin_is_given = settings.origin != Settings().origin
    try:
        if not origin_is_given or client.status()["origin"] == settings.origin:
            return client.refs() if ref is None else client.files(ref)
    except NoMount:
        if not (origin_is_given or os.path.exists(settings.origin)):
            raise
    return _browse_directly(settings, ref)


def _browse_directly(settings: Settings, ref: str | None) -> list[Json]:
    from modelcache.cache import listing
    from modelcache.cache.node import Node
    from modelcache.snapshot.refs import parse_target

    with closing(Node(settings)) as node:
        if ref is None:
            return list(map(msgspec.to_builtins, listing.refs(node)))
        return list(map(msgspec.to_builtins, listing.files(node, node.resolve(parse_target(ref)))))
