"""What a node has fetched and stored, as its operator would measure it."""

import subprocess
import time

from modelcache.daemon.client import Client
from modelcache.fill.pace import MAX_JOB_CHUNKS
from support import MIB, wait_until

_QUIET_SECONDS = 1


def settled_network_bytes(mount):
    """The bytes that have come from the origin, once no more are coming."""
    last, since = None, 0

    def is_quiet():
        nonlocal last, since
        status = Client(mount.run_dir).status()
        if status["network_bytes"] != last or status["budget"]["connections_in_use"]:
            last, since = status["network_bytes"], time.monotonic()
        return time.monotonic() - since > _QUIET_SECONDS

    wait_until(is_quiet, "fetching to stop", timeout=90)
    return last


def most_fetched(size, retries):
    """A job that is raced on a busy machine may bring all its chunks before it is cancelled."""
    return size + retries * min(size, MAX_JOB_CHUNKS * MIB)


def bytes_on_disk(mount):
    """The blocks of the cache directory and the state directory."""
    # du complains of a file that is evicted under it, and still gives the total.
    command = ["du", "-scB1", mount.cache, f"{mount.cache}.state"]
    return int(subprocess.run(command, capture_output=True, timeout=60).stdout.split()[-2])
