"""`kill -9` of `pull` and of write-through leaves only sound blobs, and the next try finishes."""

import itertools
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress

from faults.rig import Node, unsound_blobs
from store.helpers import key_of

from modelcache.publish.verification import verify
from modelcache.sources import open_store
from support import MIB, REPO, blob_path, cli, wait_until


def contents(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_pull_and_its_write_through_at_each_rename_or_delete(disk, tmp_path):
    node, volume = Node(tmp_path / "node"), disk.attach()
    model = node.add({"weights": 2 * MIB + 1})
    for step in itertools.count():
        home = tmp_path / str(step)
        command = ["pull", model.ref, "--to", home / "out/model", *node.origin_flags]
        command += ["--cache-dir", home / "cache", "--volume", volume]
        killer = [sys.executable, REPO / "tests/store/killed.py", str(step)]
        done = subprocess.run([*killer, *command], capture_output=True, timeout=100)
        if done.returncode != -signal.SIGKILL:
            assert done.returncode == 0 and step > 6, done.stderr
            assert blob_path(volume, model.files["weights"]).exists()
            break
        assert not unsound_blobs(home / "cache") and not unsound_blobs(volume)
        assert not (home / "out/model").exists() or contents(home / "out/model") == model.files
        if (volume / "store.json").exists():
            assert verify(open_store(volume)).problems == []
        cli(*command)
        assert contents(home / "out/model") == model.files
        assert list((home / "out").rglob("weights")) == [home / "out/model/weights"]
        for path in volume.iterdir():
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def test_a_pull_killed_mid_transfer_resumes(own_node, tmp_path):
    model, proxy = own_node.add({"weights": 12 * MIB}), own_node.proxy
    command = ["pull", model.ref, "--to", tmp_path / "model", "--cache-dir", own_node.cache]
    command += own_node.origin_flags
    passed = set()

    def only_the_first_request(method, path):
        if model.digest("weights") not in path or not passed:
            passed.update([path] * (model.digest("weights") in path))
            return None
        return "stall"

    proxy.fault = only_the_first_request
    pull = own_node.spawn(*command)

    def stored_chunk():
        for path in own_node.cache.glob("partial/*-*-*"):
            found = path.read_bytes()
            for chunk in (slice(at, at + MIB) for at in range(0, len(data), MIB)):
                if found[chunk] == data[chunk]:
                    return chunk
        return None

    data = model.files["weights"]
    chunk = wait_until(stored_chunk)
    pull.kill()
    pull.wait()
    assert not (tmp_path / "model").exists() and not unsound_blobs(own_node.cache)
    proxy.calm()
    # With that chunk spoilt in the origin, only a pull that resumes can succeed.
    own_node.store.store.write(key_of(data), data[: chunk.start] + bytes(MIB) + data[chunk.stop :])
    cli(*command)
    assert contents(tmp_path / "model") == model.files
    assert not list(tmp_path.glob(".modelcache-pull-*"))


def test_a_worker_killed_halfway_through_a_write_through(disk, own_node):
    volume, model = disk.attach_ext4(128 * MIB), own_node.add({"weights": 48 * MIB})
    own_node.start("--volume", volume)
    worker, reader = own_node.worker_pid, model.reader()
    copy, deadline = blob_path(volume, model.files["weights"]), time.monotonic() + 100

    def is_halfway():
        with suppress(FileNotFoundError):
            return any(path.stat().st_size > MIB for path in volume.glob("tmp/*"))

    while not (is_halfway() or copy.exists()):  # no pause, or the moment would be missed
        assert time.monotonic() < deadline
    os.kill(worker, signal.SIGKILL)
    own_node.wait_for_worker(1)
    assert reader.outcome() == model.read() == "ok"
    assert not unsound_blobs(volume)
    own_node.cli("evict", model.ref)
    model.prefetch()
    wait_until(copy.exists)
    assert not unsound_blobs(volume)
