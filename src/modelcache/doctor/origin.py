"""Asks the origin itself, past every cache. A worker runs this with its own credentials."""

import difflib
import itertools
import os
from collections.abc import Iterator
from contextlib import suppress
from queue import Empty, SimpleQueue

from modelcache.doctor.findings import Finding, failure, fine
from modelcache.errors import Denied, Invalid, ModelcacheError, NotFound
from modelcache.snapshot import layout
from modelcache.snapshot.refs import Ref
from modelcache.sources import Store
from modelcache.threads import spawn

_PATIENCE_SECONDS = 15
_MAX_COMPARED = 10_000
_MAX_TAGS_SHOWN = 10
_REACH = "check --origin, --endpoint-url and the network; what is cached still loads"


def examine(store: Store, target: Ref | str | None) -> list[Finding]:
    answers: SimpleQueue[list[Finding]] = SimpleQueue()
    spawn("doctor", lambda: answers.put(_examine(store, target)))
    try:
        return answers.get(timeout=_PATIENCE_SECONDS)
    except Empty:
        text = f"{store.location} gave no answer in {_PATIENCE_SECONDS} s"
        return [failure("origin", "origin_unavailable", text, _REACH)]


def _examine(store: Store, target: Ref | str | None) -> list[Finding]:
    try:
        # The listing also proves the permission without which a missing key is a 403.
        if not store.has_any(layout.REFS) and store.read_marker() is None:
            text = f"{store.location} holds no modelcache store"
            fix = "check --origin, or fill it with `modelcache publish` or `modelcache import`"
            return [failure("origin", "no_store", text, fix)]
        found = [fine("origin", f"{store.location} answers")]
        return found if target is None else [*found, _look_for(store, target)]
    except Denied as error:
        fix = (
            "give the worker an AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY (or a profile) "
            "that can list and read the bucket, and restart it"
        )
        return [failure("origin", "bad_credentials", str(error), fix)]
    except (ModelcacheError, OSError) as error:
        return [failure("origin", "origin_unavailable", str(error), _REACH)]


def _look_for(store: Store, target: Ref | str) -> Finding:
    id = target
    if isinstance(target, Ref):
        try:
            id = store.read_pointer(layout.ref_key(target))
        except NotFound:
            return _explain_absence(store, target)
        except Invalid as error:
            return failure("ref", "broken_ref", str(error), "publish it again with --move")
    if store.stat(layout.manifest_key(str(id))):
        return fine("ref", f"{target} is snapshot {id}" if id != target else "the snapshot exists")
    text = f"the origin has no snapshot {id}"
    return failure("ref", "missing_snapshot", text, "publish it again with --repair")


def _explain_absence(store: Store, ref: Ref) -> Finding:
    if tags := sorted(other.tag for other in _refs(store, f"{ref.repo.path}/")):
        nearest = difflib.get_close_matches(ref.tag, tags, _MAX_TAGS_SHOWN, cutoff=0)
        text = f"{ref.repo} has no tag {ref.tag!r}; it has {', '.join(nearest)}"
        fix = f"use {ref.repo}:{nearest[0]}, or run `modelcache publish SOURCE {ref}`"
        return failure("ref", "missing_tag", text, fix)
    repos = {str(other.repo).lower(): other.repo for other in _refs(store, "")}
    typed = str(ref.repo).lower()
    close = difflib.get_close_matches(typed, repos, 1, cutoff=0.8) or [
        name for name in repos if os.path.basename(name) == os.path.basename(typed)
    ]
    fix = f"run `modelcache publish hf://{ref.repo}`, or publish a directory as {ref}"
    hint = f"did you mean {repos[close[0]]}? If not, " if close else ""
    return failure("ref", "missing_model", f"the origin has no {ref.repo}", hint + fix)


def _refs(store: Store, prefix: str) -> Iterator[Ref]:
    for entry in itertools.islice(store.walk(layout.REFS + prefix), _MAX_COMPARED):
        with suppress(Invalid):
            yield Ref.from_path(entry.key.removeprefix(layout.REFS))
