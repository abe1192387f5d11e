"""Hints: which blob a Hub hash stands for, so that no large file is downloaded twice.

They are written as each file lands, which lets an interrupted publish resume. Losing one costs a
download.
"""

import msgspec

from modelcache.errors import Invalid, NotFound
from modelcache.snapshot import layout
from modelcache.snapshot.digests import BlobSpec, is_digest
from modelcache.sources import Store


def read_hint(store: Store, key: str) -> BlobSpec | None:
    try:
        spec = msgspec.json.decode(store.read(key, 1024), type=BlobSpec)
    except (NotFound, Invalid, ValueError):
        return None
    return spec if is_digest(spec.blob) and is_digest(spec.table or "") else None


def write_hint(store: Store, hub_hash: str, spec: BlobSpec) -> None:
    store.write(layout.hint_key(hub_hash), msgspec.json.encode(spec))
