"""`publish`: a directory, on disk or in a bucket, or a Hub repo becomes a snapshot with a name."""

import msgspec

from modelcache.errors import Invalid
from modelcache.publish import naming
from modelcache.publish.bucket import Access
from modelcache.publish.checkpoint import Incomplete, require_whole
from modelcache.publish.job import Job
from modelcache.publish.plans import Plan, plan_for
from modelcache.publish.selection import Selection
from modelcache.publish.writer import Writer, require_bucket
from modelcache.snapshot import layout
from modelcache.snapshot.digests import is_digest
from modelcache.snapshot.manifest import Manifest
from modelcache.snapshot.signatures import Signer
from modelcache.sources import Store


class Published(msgspec.Struct, kw_only=True):
    ref: str
    aliases: list[str]
    snapshot: str = ""
    """Empty after a dry run of a remote source, whose files are not read."""
    commit: str = ""
    files: int
    bytes: int
    uploaded_bytes: int = 0
    repaired_blobs: int = 0
    origin: str
    created_store: bool = False
    dry_run: bool
    replaced: str | None = None
    """The other snapshot that the tag named before."""
    paths: list[str] | None = None
    """The files that a dry run would publish."""


def publish(
    store: Store,
    source: str,
    ref: str | None = None,
    selection: Selection | None = None,
    *,
    move: bool = False,
    repair: bool = False,
    in_place: bool = False,
    dry_run: bool = False,
    signer: Signer | None = None,
    access: Access | None = None,
    job: Job | None = None,
) -> Published:
    """Publish a directory, a bucket's prefix or a Hub repo. Safe to interrupt and to repeat."""
    selection = selection or Selection()
    if ref and is_digest(ref):
        raise Invalid("a snapshot id comes from the content; give a name, as org/name[:tag]")
    if in_place:
        require_bucket(source)
    plan = plan_for(store, source, ref, selection, access or Access(), signer, job)
    trust_hints = signer is None or plan.checks_hints
    writer = Writer(
        store, job, repair=repair, in_place=in_place, dry_run=dry_run, trust_hints=trust_hints
    )
    for name in plan.refs:
        if move:
            naming.refuse_if_signed(store, name, signer)
        else:
            naming.refuse_if_taken(store, name, plan.contents)
    result = Published(
        ref=str(plan.refs[0]),
        aliases=[str(name) for name in plan.refs[1:]],
        files=len(plan.contents),
        bytes=sum(content.size for content in plan.contents),
        origin=store.location,
        dry_run=dry_run,
        replaced=naming.snapshot_at(store, layout.ref_key(plan.refs[0])),
        paths=sorted(content.path for content in plan.contents) if dry_run else None,
    )
    try:
        plan = plan._replace(contents=require_whole(plan.contents, selection.takes))
        if dry_run:
            manifest = _rehearse(writer, plan, result, move)
        else:
            manifest = _write(writer, plan, result, move, signer)
    except Incomplete as error:
        raise Incomplete(
            f"{source} is not a whole checkpoint: {error}; "
            "finish copying it, or leave that file out with --exclude"
        ) from None
    if manifest:
        result.snapshot, result.commit = manifest.id, manifest.commit
        result.uploaded_bytes, result.repaired_blobs = writer.uploaded_bytes, writer.repaired_blobs
    if result.replaced == result.snapshot:
        result.replaced = None
    return result


def _write(
    writer: Writer, plan: Plan, result: Published, move: bool, signer: Signer | None
) -> Manifest:
    with naming.writing(writer.store) as lease:
        result.created_store = lease.is_store_new
        manifest = plan.build(writer, plan.contents)
        for name in plan.refs:
            lease.check()
            naming.bind(writer.store, name, manifest, move=move, signer=signer)
        lease.check()
    return manifest


def _rehearse(writer: Writer, plan: Plan, result: Published, move: bool) -> Manifest | None:
    """Local files are hashed, which gives the exact outcome. Remote ones are not fetched."""
    result.created_store = writer.store.read_marker() is None
    if not all(content.is_local for content in plan.contents):
        result.uploaded_bytes = writer.bytes_to_copy(plan.contents)
        return None
    manifest = plan.build(writer, plan.contents)
    if not move and result.replaced not in (None, manifest.id):
        raise naming.tag_is_taken(plan.refs[0])
    return manifest
