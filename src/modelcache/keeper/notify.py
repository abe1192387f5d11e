"""Readiness and heartbeats in systemd's protocol, which `modelcache mount` listens to as well."""

import os
import socket
from contextlib import suppress

READY = b"READY=1"
ALIVE = b"WATCHDOG=1"


def notify(message: bytes) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender, suppress(OSError):
            abstract = address.startswith("@")
            sender.sendto(message, socket.MSG_DONTWAIT, "\0" + address[1:] if abstract else address)
