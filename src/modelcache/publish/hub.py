"""A Hugging Face Hub repo as the files of a snapshot.

Files stream from the Hub into the store and are checked against the Hub's hashes on the way.
`HF_ENDPOINT` and the proxy variables work as they do for `huggingface_hub`.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from posixpath import dirname, splitext

from huggingface_hub import HfApi, errors, get_session, hf_hub_url
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from modelcache.errors import Denied, Invalid, ModelcacheError, NotFound, Throttled, Unavailable
from modelcache.publish.content import Content, Pieces
from modelcache.publish.job import Job
from modelcache.publish.naming import manifest_at
from modelcache.publish.selection import Selection, is_small_file
from modelcache.publish.writer import Writer
from modelcache.snapshot import layout
from modelcache.snapshot.digests import is_digest
from modelcache.snapshot.manifest import Hub, Manifest, check_path
from modelcache.snapshot.refs import DEFAULT_TAG, KINDS, Repo, is_commit
from modelcache.sources import retry

Token = str | bool | None
"""A Hub token. None is this user's own (`HF_TOKEN`, `hf auth login`), and False is none at all."""

# What loaders probe for. A marker for each saves them a request that a read-only cache cannot keep.
_OPTIONAL_FILES = (
    *("adapter_config.json", "added_tokens.json", "audio_tokenizer_config.json"),
    *("chat_template.jinja", "chat_template.json", "config_sentence_transformers.json"),
    *("custom_generate/generate.py", "generation_config.json", "merges.txt", "model.safetensors"),
    *("model.safetensors.index.json", "modules.json", "normalizer.json"),
    *("preprocessor_config.json", "processor_config.json", "pytorch_model.bin"),
    *("pytorch_model.bin.index.json", "sentence_bert_config.json", "sentencepiece.bpe.model"),
    *("special_tokens_map.json", "spiece.model", "tokenizer.json", "tokenizer.model"),
    *("tokenizer_config.json", "video_preprocessor_config.json", "vocab.json", "vocab.txt"),
)
_TIMEOUT_SECONDS = 4 * retry.STALL_SECONDS
_LONGEST_PAUSE_SECONDS = 300


@dataclass(frozen=True)
class Revision:
    """One commit of a repo, with all of its files."""

    repo: Repo
    """The canonical name, which for a legacy or renamed repo is not the one asked for."""
    commit: str
    files: tuple[Content, ...]

    def contents(self, selection: Selection, *, keep_small: bool = False) -> list[Content]:
        """The selected files. `keep_small` adds the small ones that are not excluded by name."""
        taken = {file.path for file in self.files if selection.takes(file.path)}
        formats = {(dirname(path), splitext(path)[1]) for path in taken}

        def is_kept(file: Content) -> bool:
            # The index of a format that was left out would send loaders after its shards.
            indexed, is_index, _ = file.path.partition(".index.")
            if is_index and (dirname(indexed), splitext(indexed)[1]) not in formats:
                return False
            small = is_small_file(file.path, in_lfs=file.sha256 is not None)
            return small and not selection.excludes(file.path)

        return [f for f in self.files if f.path in taken or (keep_small and is_kept(f))]

    def allowed(self, patterns: str | Sequence[str] | None) -> list[Content]:
        """The files that `snapshot_download` takes with these `allow_patterns`."""
        if patterns is None:
            return list(self.files)
        include = (patterns,) if isinstance(patterns, str) else tuple(patterns)
        return self.contents(Selection(include)) if include else []

    def build(
        self, writer: Writer, contents: Sequence[Content], stored_as: Repo | None = None
    ) -> Manifest:
        """Store the blobs and manifest of some of the files. No ref is written."""
        optional = set(_OPTIONAL_FILES if self.repo.kind == "models" else ())
        hub = Hub(self.commit, tuple(sorted(optional - {file.path for file in self.files})))
        earlier = manifest_at(writer.store, layout.commit_key(stored_as or self.repo, self.commit))
        return writer.snapshot(contents, hub=hub, earlier=earlier)


def resolve(
    repo_id: str, repo_type: str | None = None, revision: str | None = None, token: Token = None
) -> Revision:
    """Ask the Hub what a branch, tag or commit is now. It fails unless `token` may download it.

    `repo_type` is `model` (the default), `dataset` or `space`, with or without the plural.
    """
    repo_type = (repo_type or "model").removesuffix("s")
    if f"{repo_type}s" not in KINDS:
        raise Invalid(f"{repo_type!r} is not a repo type; use model, dataset or space")
    asked = Repo.parse(f"{repo_type}s/{repo_id}")
    what = f"hf://{asked}@{revision or DEFAULT_TAG}"
    api = HfApi(token=token)

    def attempt() -> Revision:
        with _explained(what):
            info = api.repo_info(
                repo_id, revision=revision, repo_type=repo_type, timeout=_TIMEOUT_SECONDS
            )
            repo, commit = Repo.parse(f"{asked.kind}/{info.id}"), info.sha or ""
            if not is_commit(commit):
                raise Invalid(f"the Hub names no commit for {what}")
            if getattr(info, "gated", False):  # anyone may list it, and the store may have it
                api.auth_check(info.id, repo_type=repo_type)
            tree = api.list_repo_tree(info.id, recursive=True, revision=commit, repo_type=repo_type)
            files = [_content(repo, commit, f, token) for f in tree if isinstance(f, RepoFile)]
            return Revision(repo, commit, tuple(files))

    return retry.retrying(attempt)


def _content(repo: Repo, commit: str, file: RepoFile, token: Token) -> Content:
    check_path(file.path)
    sha256 = file.lfs.sha256 if file.lfs else None
    if not is_commit(file.blob_id) or not (sha256 is None or is_digest(sha256)):
        raise Invalid(f"the Hub gives no hash for {file.path!r} of {repo}; check HF_TOKEN")
    read = partial(download, repo, commit, file.path, token)
    return Content(file.path, file.size, read, git_id=file.blob_id, sha256=sha256)


def download(
    repo: Repo, commit: str, path: str, token: Token, offset: int = 0, job: Job | None = None
) -> Pieces:
    """A file's bytes from `offset` on, resumed after a fault from where they broke off."""
    what = f"{path!r} of hf://{repo}"
    url = hf_hub_url(repo.repo_id, path, repo_type=repo.kind.removesuffix("s"), revision=commit)
    failures = 0
    while True:
        headers = build_hf_headers(token=token) | {"Accept-Encoding": "identity"}
        headers |= {"Range": f"bytes={offset}-"} if offset else {}
        try:
            with (
                _explained(what),
                get_session().stream(
                    "GET", url, headers=headers, timeout=_TIMEOUT_SECONDS, follow_redirects=True
                ) as response,
            ):
                hf_raise_for_status(response)
                position = offset if response.status_code == 206 else 0  # Range may be ignored
                for piece in response.iter_bytes():
                    position += len(piece)
                    if position > offset:
                        yield piece[offset - position :]
                        offset, failures = position, 0
                return
        except Denied:
            raise
        except Unavailable:
            if job:
                job.advance()  # a Hub that sends nothing would never let a cancel be seen
            failures += 1
            if failures >= retry.ATTEMPTS:
                raise
            time.sleep(retry.backoff(failures))


@contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except errors.OfflineModeIsEnabled:
        raise Invalid(f"{what} needs the Hub; unset HF_HUB_OFFLINE for this command") from None
    except errors.HFValidationError as error:
        raise Invalid(f"{what}: {error}") from None
    except errors.HfHubHTTPError as error:
        if error.response.status_code == 429:  # the Hub's limits reset in minutes, not seconds
            asked = error.response.headers.get("retry-after", "")
            time.sleep(min(int(asked), _LONGEST_PAUSE_SECONDS) if asked.isdecimal() else 0)
        raise _classify(what, error) from None
    except errors.HTTPError as error:  # type: ignore[attr-defined]
        raise Unavailable(f"{what}: the Hub did not answer ({type(error).__name__})") from None
    except (KeyError, TypeError, ValueError):
        raise Invalid(f"{what}: the answer is not the Hub's; check HF_ENDPOINT") from None


def _classify(what: str, error: errors.HfHubHTTPError) -> ModelcacheError:
    status = error.response.status_code
    if isinstance(error, errors.GatedRepoError):
        return Denied(f"{what} is gated; accept its terms on the Hub, and set HF_TOKEN")
    if isinstance(error, errors.RevisionNotFoundError):
        return NotFound(f"{what}: the repo has no such branch, tag or commit")
    if isinstance(error, errors.RepositoryNotFoundError) or status == 404:
        return NotFound(f"{what} is not on the Hub; check the name, or set HF_TOKEN if private")
    if status in (401, 403):
        return Denied(f"{what}: the Hub refused with HTTP {status}; check the name and HF_TOKEN")
    if status == 429:
        return Throttled(f"{what}: the Hub is limiting requests; set HF_TOKEN, or try again later")
    return Unavailable(f"{what}: the Hub answered HTTP {status}; try again later")
