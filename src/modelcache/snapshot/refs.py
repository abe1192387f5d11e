"""Names of repos and refs, as users type them and as stores and the mount spell them."""

import re
from dataclasses import dataclass
from urllib.parse import quote, unquote

from modelcache.errors import Invalid
from modelcache.snapshot.digests import is_digest

KINDS = ("models", "datasets", "spaces")
NO_ORG = "_"
DEFAULT_TAG = "main"
MAX_POINTER_BYTES = 1024

# The Hub's own rule. `--` and a dash at either end would make `models--org--name` ambiguous.
_NAME = re.compile(r"(?!.*--)\w([\w.-]{0,94}\w)?", re.ASCII)
_COMMIT = re.compile(r"[0-9a-f]{40}")


def is_name(text: str) -> bool:
    return _NAME.fullmatch(text) is not None


def is_commit(text: str) -> bool:
    return _COMMIT.fullmatch(text) is not None


@dataclass(frozen=True, order=True)
class Repo:
    kind: str
    org: str
    name: str

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise Invalid(f"{self.kind!r} is not one of {', '.join(KINDS)}")
        for part in (self.org, self.name):
            if not is_name(part):
                raise Invalid(
                    f"{part!r} is not a valid org or name; use up to 96 letters, digits, '_', '.' "
                    "and '-', with no '--', and no '.' or '-' at either end"
                )

    @classmethod
    def parse(cls, text: str) -> "Repo":
        """From `[kind/][org/]name`."""
        parts = text.split("/")
        kind = parts.pop(0) if len(parts) > 1 and parts[0] in KINDS else "models"
        if len(parts) > 2:
            raise Invalid(f"{text!r} is not a ref; write org/name[:tag]")
        return cls(kind, parts[0] if len(parts) == 2 else NO_ORG, parts[-1])

    @classmethod
    def from_hub_folder(cls, folder: str) -> "Repo":
        kind, *parts = folder.split("--")
        if len(parts) not in (1, 2) or parts[:-1] == [NO_ORG]:
            raise Invalid(f"{folder!r} is not a Hugging Face cache folder")
        return cls(kind, parts[0] if len(parts) == 2 else NO_ORG, parts[-1])

    @property
    def repo_id(self) -> str:
        return self.name if self.org == NO_ORG else f"{self.org}/{self.name}"

    @property
    def hub_folder(self) -> str:
        return f"{self.kind}--{self.repo_id.replace('/', '--')}"

    @property
    def path(self) -> str:
        return f"{self.kind}/{self.org}/{self.name}"

    def __str__(self) -> str:
        plain = self.kind == "models" and self.org not in KINDS
        return self.repo_id if plain else f"{self.kind}/{self.repo_id}"


@dataclass(frozen=True, order=True)
class Ref:
    repo: Repo
    tag: str = DEFAULT_TAG

    def __post_init__(self) -> None:
        # The Hugging Face view spells a tag's slashes as directories.
        nested_badly = any(part in ("", ".", "..") for part in self.tag.split("/"))
        if nested_badly or not self.tag.isprintable() or len(self.segment) > 255:
            raise Invalid(
                f"{self.tag[:80]!r} is not a valid tag; use up to 255 printable bytes, "
                "with no empty, '.' or '..' part between slashes"
            )

    @classmethod
    def parse(cls, text: str, default_tag: str = DEFAULT_TAG) -> "Ref":
        """From `[kind/][org/]name[:tag]`."""
        name, colon, tag = text.strip().partition(":")
        return cls(Repo.parse(name.rstrip("/")), tag if colon else default_tag)

    @classmethod
    def from_path(cls, path: str) -> "Ref":
        """From `<kind>/<org>/<name>/<encoded tag>`."""
        parts = path.split("/")
        if len(parts) != 4 or (ref := cls(Repo(*parts[:3]), unquote(parts[3]))).path != path:
            raise Invalid(f"{path!r} is not the path of a ref")
        return ref

    @property
    def segment(self) -> str:
        return quote(self.tag, safe="")

    @property
    def path(self) -> str:
        """Where the ref lies under the mount, and under a store's `refs/`."""
        return f"{self.repo.path}/{self.segment}"

    def __str__(self) -> str:
        return f"{self.repo}:{self.tag}"


def parse_target(text: str) -> Ref | str:
    """What commands call REF: a ref, or a snapshot id."""
    return text.strip() if is_digest(text.strip()) else Ref.parse(text)


def encode_pointer(snapshot: str) -> bytes:
    return snapshot.encode()


def decode_pointer(key: str, data: bytes) -> str:
    """The snapshot id in a ref or commit file, as we write it or as an editor saves it."""
    snapshot = data.decode("utf-8-sig", "replace").strip()
    if not is_digest(snapshot):
        raise Invalid(f"{key} does not hold a snapshot id; publish it again with --move")
    return snapshot
