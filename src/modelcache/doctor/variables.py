"""Whether the Hugging Face clients of this environment would use the mount."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from modelcache.doctor.findings import Finding, failure, fine, warning

_CHECK = "variables"
_WRITTEN_TO = ("HF_HOME", "HF_DATASETS_CACHE", "HF_MODULES_CACHE", "HF_XET_CACHE")
_OVERRIDES = ("TRANSFORMERS_CACHE", "SENTENCE_TRANSFORMERS_HOME")
_TRUE = ("1", "ON", "YES", "TRUE")


def examine(environment: Mapping[str, str], mountpoint: str) -> list[Finding]:
    """This follows symlinks, so the mount must be one that answers."""
    found = list(_problems(environment, Path(os.path.realpath(mountpoint))))
    return found or [fine(_CHECK, "Hugging Face clients load from the mount")]


def _problems(environment: Mapping[str, str], mount: Path) -> Iterator[Finding]:
    def place(name: str) -> Path | None:
        value = environment.get(name)
        return Path(os.path.realpath(os.path.expanduser(value))) if value else None

    hub = mount / "hub"
    cache, export = place("HF_HUB_CACHE") or place("HUGGINGFACE_HUB_CACHE"), "export HF_HUB_CACHE="
    in_use = cache == hub or (cache is not None and _links_into(cache, hub))
    if cache is None:
        text = "HF_HUB_CACHE is not set, so loading by name does not use the mount"
        yield warning(_CHECK, "hf_hub_cache", text, f"{export}{hub} HF_HUB_OFFLINE=1")
    elif not in_use:
        text = f"HF_HUB_CACHE is {cache}, which is not the mount's hub directory"
        yield failure(_CHECK, "hf_hub_cache", text, f"{export}{hub}")
    offline = environment.get("HF_HUB_OFFLINE") or environment.get("TRANSFORMERS_OFFLINE", "")
    if cache == hub and offline.upper() not in _TRUE:
        text = "HF_HUB_OFFLINE is not 1, so a load fails once the Hub has a newer commit"
        yield warning(_CHECK, "hf_hub_offline", text, "export HF_HUB_OFFLINE=1")
    for name in _WRITTEN_TO:
        if (path := place(name)) and path.is_relative_to(mount):
            text = f"{name} is in the mount, which is read-only, and clients write there"
            yield failure(_CHECK, "hf_read_only", text, f"unset {name}, or make it writable space")
    for name in _OVERRIDES:
        if in_use and place(name) not in (None, cache):
            text = f"{name} is set, and the clients that read it ignore HF_HUB_CACHE"
            yield warning(_CHECK, "hf_override", text, f"unset {name}")


def _links_into(cache: Path, hub: Path) -> bool:
    """A writable cache may hold symlinks to the mount's repos."""
    return not cache.is_relative_to(hub.parent) and any(
        repo.is_symlink() and repo.resolve().parent == hub for repo in cache.glob("*--*")
    )
