"""`publish`: a directory or a Hub repo becomes a snapshot with a name."""

from collections.abc import Callable, Sequence

import msgspec

from modelcache.errors import Invalid
from modelcache.publish import naming
from modelcache.publish.content import Content
from modelcache.publish.directory import LocalTree
from modelcache.publish.job import Job
from modelcache.publish.selection import Selection
from modelcache.publish.writer import Writer
from modelcache.snapshot.digests import is_digest
from modelcache.snapshot.manifest import Manifest
from modelcache.snapshot.refs import Ref
from modelcache.sources import Store

HUB_SCHEME = "hf://"


class Published(msgspec.Struct):
    ref: str
    aliases: list[str]
    snapshot: str
    commit: str
    files: int
    bytes: int
    uploaded_bytes: int
    repaired_blobs: int


def publish(
    store: Store,
    source: str,
    ref: str | None = None,
    selection: Selection | None = None,
    *,
    move: bool = False,
    repair: bool = False,
    job: Job | None = None,
) -> Published:
    """Publish a directory or `hf://org/name[@rev]`. Safe to interrupt and to repeat."""
    selection = selection or Selection()
    if ref and is_digest(ref):
        raise Invalid("a snapshot id comes from the content; give a name, as org/name[:tag]")
    plan = _plan_hub if source.startswith(HUB_SCHEME) else _plan_directory
    refs, contents, build = plan(store, source, ref, selection)
    writer = Writer(store, job, repair=repair)
    with naming.writing(store) as lease:
        for name in () if move else refs:
            naming.refuse_if_taken(store, name, contents)
        manifest = build(writer)
        for name in refs:
            lease.check()
            naming.bind(store, name, manifest, move=move)
        lease.check()
    return Published(
        ref=str(refs[0]),
        aliases=[str(name) for name in refs[1:]],
        snapshot=manifest.id,
        commit=manifest.commit,
        files=len(contents),
        bytes=sum(content.size for content in contents),
        uploaded_bytes=writer.uploaded_bytes,
        repaired_blobs=writer.repaired_blobs,
    )


_Plan = tuple[list[Ref], Sequence[Content], Callable[[Writer], Manifest]]


def _plan_directory(store: Store, source: str, ref: str | None, selection: Selection) -> _Plan:
    if "://" in source:
        raise Invalid(f"{source} is not a directory or hf://org/name; for a cache, use import")
    tree = LocalTree(source, selection, store)
    if ref is None:
        raise Invalid(f"a directory needs a name: publish {source} org/name[:tag]")
    if not tree.contents and selection != Selection():
        raise Invalid(f"no file in {source} is selected; check --include and --exclude")
    if not tree.contents and not tree.empty_dirs:
        raise Invalid(f"{source} is empty; give the directory that holds the model")
    return [Ref.parse(ref)], tree.contents, tree.build


def _plan_hub(store: Store, source: str, ref: str | None, selection: Selection) -> _Plan:
    from modelcache.publish import hub  # huggingface_hub is slow to import

    asked = Ref.parse(source.removeprefix(HUB_SCHEME).replace("@", ":", 1))
    named = Ref.parse(ref, asked.tag) if ref else None
    revision = hub.resolve(asked.repo.repo_id, asked.repo.kind, asked.tag)
    if not any(selection.takes(file.path) for file in revision.files):
        raise Invalid(f"no file in {source} is selected; check --include and --exclude")
    contents = revision.contents(selection, keep_small=asked.repo.kind == "models")
    refs = [named] if named else list(dict.fromkeys([asked, Ref(revision.repo, asked.tag)]))
    return refs, contents, lambda writer: revision.build(writer, contents, refs[0].repo)
