"""Remove a node's start-up taint, once a read through the mount has worked.

A pod that starts before the mount sees an empty directory, so nodes are born tainted. Other
controllers edit the same list at the same time: a patch names the entry that it expects at an
index, and a lost race is read again.
"""

import logging
import os
import ssl
import time
from pathlib import Path
from typing import Any, NoReturn

import httpx

from modelcache import host
from modelcache.errors import Denied, Invalid, ModelcacheError, NotFound, Unavailable
from modelcache.sources.retry import retrying

log = logging.getLogger(__name__)

_LONGEST_PAUSE_SECONDS = 300
_PAUSE_AFTER_ERROR_SECONDS = 5


class Node:
    """One Node object, reached as a pod reaches it."""

    def __init__(self, name: str, service_account: Path) -> None:
        address = os.environ.get("KUBERNETES_SERVICE_HOST")
        if not address or not (service_account / "ca.crt").exists():
            raise Invalid(
                f"KUBERNETES_SERVICE_HOST or {service_account}/ca.crt is missing; "
                "run untaint in a pod that has a service account"
            )
        port = int(os.environ.get("KUBERNETES_SERVICE_PORT", "443"))
        self.name = name
        self._url = httpx.URL(scheme="https", host=address, port=port, path=f"/api/v1/nodes/{name}")
        self._token = service_account / "token"
        self._trust = ssl.create_default_context(cafile=service_account / "ca.crt")

    def taints(self) -> list[dict[str, str]]:
        return list(self._request("GET")["spec"].get("taints", []))

    def remove_taint(self, key: str) -> bool:
        """Remove every taint with this key and no other. False if there was none."""

        def attempt() -> bool:
            patch: list[dict[str, str]] = []
            for index, taint in reversed(list(enumerate(self.taints()))):
                if taint["key"] == key:
                    patch.append({"op": "test", "path": f"/spec/taints/{index}/key", "value": key})
                    patch.append({"op": "remove", "path": f"/spec/taints/{index}"})
            if patch:
                self._request("PATCH", patch)
            return bool(patch)

        return retrying(attempt)

    def _request(self, method: str, patch: object = None) -> Any:
        # The kubelet rotates the token, so it is read for each request.
        headers = {
            "Authorization": f"Bearer {self._token.read_text().strip()}",
            "Content-Type": "application/json-patch+json",
        }
        try:
            response = httpx.request(
                method, self._url, json=patch, headers=headers, verify=self._trust, trust_env=False
            )
        except httpx.HTTPError as error:
            raise Unavailable(f"no answer from {self._url}: {error}") from None
        if response.is_success:
            return response.json()
        if response.status_code == 404:
            raise NotFound(f"there is no node {self.name}; give --node the pod's spec.nodeName")
        problem = f"{method} of node {self.name} got {response.status_code}"
        if response.status_code in (401, 403):
            raise Denied(f"{problem}; the service account needs get and patch on its own node")
        # A lost race is 409, or 422 for a failed `test`.
        raise Unavailable(f"{problem}: {' '.join(response.text.split())[:300]}")


def mount_answers(mountpoint: str) -> bool:
    """Blocks while the keeper holds a mount that no worker serves yet."""
    parent, name = os.path.split(mountpoint)
    mount = host.mount_at(os.path.join(os.path.realpath(parent), name))
    if mount is None or not mount.fstype.startswith("fuse"):
        return False
    try:
        return Path(mountpoint, ".ready").read_bytes() == b"ok\n"
    except OSError:
        return False


def untaint(node: Node, key: str, mountpoint: str) -> bool:
    """Wait for the mount, then remove the taint. False if the node did not have it."""
    if all(taint["key"] != key for taint in retrying(node.taints)):
        return False
    if not mount_answers(mountpoint):
        log.info("node %s keeps the taint %s until %s answers", node.name, key, mountpoint)
        while not mount_answers(mountpoint):
            time.sleep(0.25)
    return node.remove_taint(key)


def keep_untainted(node: Node, key: str, mountpoint: str) -> NoReturn:
    """Look again ever more rarely: Karpenter may add its start-up taints after we start."""
    pause = 1.0
    while True:
        try:
            if untaint(node, key, mountpoint):
                log.info("removed the taint %s from node %s", key, node.name)
            pause = min(pause * 1.5, _LONGEST_PAUSE_SECONDS)
        except ModelcacheError as error:
            log.warning("%s", error)
            pause = _PAUSE_AFTER_ERROR_SECONDS
        time.sleep(pause)
