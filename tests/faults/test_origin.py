"""An origin that answers badly: a reader gets the right bytes or EIO, and never ENOENT."""

import errno
import os
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from faults.rig import always, errno_of, first
from store.helpers import key_of

from support import MIB, wait_until

FILES = {"config.json": 700, "weights": 3 * MIB + 5}


@pytest.mark.parametrize(
    "fault", [429, 500, 503, 404, "reset", "cut", "short", "flip", "html", "junk"]
)
def test_a_burst_on_every_request_is_ridden_out(node, fault):
    model = node.add(FILES)
    # Nothing tells a listing with a wrong byte from a true one, but TLS.
    node.proxy.fault = first(2, fault, where=f"{node.store.store.bucket}/" * (fault == "flip"))
    assert model.read() == "ok"
    assert os.listdir(model.path.parent) == ["main"]
    hit = " ".join(path for _, path in node.proxy.injected)
    assert all(part in hit for part in ("/refs/", model.id, model.digest("weights")))
    assert ("list-type" in hit) == (fault != "flip")


def test_a_server_that_ignores_ranges(node):
    model = node.add({"weights": 9 * MIB + 1})
    node.proxy.fault = always("ignore-range")
    assert model.read(way="load") == "ok"
    assert len([path for _, path in node.proxy.injected if model.digest("weights") in path]) > 1


@pytest.mark.parametrize("fault", ["trickle", "stall"])
def test_a_reader_does_not_wait_for_stragglers(node, fault):
    model = node.add({"weights": 4 * MIB})
    digest, late = model.digest("weights"), []

    def choose(method, path):
        if fault == "stall":  # asked again and again, so it goes by the connection's thread
            late[:] = late or [threading.get_ident()] * (digest in path)
            return fault if threading.get_ident() in late else None
        return straggle(method, path)

    straggle = first(8, fault, digest)
    node.proxy.fault = choose
    assert model.read(way="load") == "ok"
    assert node.proxy.injected
    if fault == "trickle":
        wait_until(lambda: not any(digest in path for path in list(node.proxy.in_flight)))


def test_a_prefetch_does_not_wait_for_a_trickle(node):
    model = node.add({"weights": 4 * MIB})
    node.proxy.fault = first(1, "trickle", model.digest("weights"))
    node.cli("prefetch", model.ref, timeout=100)  # one chunk of the trickle would take 128 s
    assert node.proxy.injected and model.cached("weights").exists()


def test_throttled_reads_of_one_object(node):
    model = node.add({"weights": 24 * MIB})
    node.proxy.fault, node.proxy.max_reads = always("slow"), 2
    assert model.read(way="load") == "ok"
    assert 429 in dict(node.proxy.injected)


@pytest.mark.parametrize("what", ["config.json", "weights", "table"])
def test_bytes_that_are_always_wrong_are_an_error_until_they_are_right(node, what):
    model = node.add(FILES | {"other": 2 * MIB})
    name = "weights" if what == "table" else what
    key = key_of(model.table(name) if what == "table" else model.files[name])
    before = node.status()["corrupt_chunks"]
    node.proxy.fault = always("flip", key)
    assert model.read(name) == "EIO"
    assert model.read(name, way="load") == "SIGBUS"
    assert model.read("other") == "ok"
    assert node.status()["corrupt_chunks"] > before and not (node.cache / key).exists()
    node.wait_for_log(key.rpartition("/")[2])
    node.proxy.calm()
    assert model.read() == "ok"


@pytest.mark.parametrize("kept", [None, 0, MIB + 1], ids=["deleted", "emptied", "truncated"])
def test_a_blob_that_the_origin_has_lost_is_an_error_until_it_is_repaired(node, kept):
    model = node.add(FILES)
    data = model.files["weights"]
    if kept is None:
        node.store.store.delete(key_of(data))
    else:
        node.store.store.write(key_of(data), data[:kept])
    assert model.read("weights") == "EIO"
    assert (model.path / "weights").stat().st_size == len(data)
    node.store.store.write(key_of(data), data)
    assert model.read() == "ok"


@pytest.mark.parametrize("flips", [0, 1])
def test_a_chunk_is_fetched_beside_its_table_and_still_checked(node, flips):
    model = node.add({"weights": 3 * MIB})
    table, flip = key_of(model.table("weights")), first(flips, "flip", model.digest("weights"))
    node.proxy.fault = lambda method, path: "stall" if table in path else flip(method, path)
    before, reader = node.status(), model.reader(way="peek")
    wait_until(lambda: model.digest("weights") in str(node.proxy.requests), "the chunk")
    assert reader.poll() is None
    node.proxy.calm()
    assert reader.outcome() == "ok"
    after = node.status_after(before["network_bytes"] + (2 + flips) * MIB)
    assert after["corrupt_chunks"] - before["corrupt_chunks"] == flips
    assert after["network_bytes"] - before["network_bytes"] == (2 + flips) * MIB


def test_a_lost_table_is_not_asked_for_once_its_readers_have_gone(node):
    model = node.add({"weights": 40 * MIB})
    node.store.store.delete(key_of(model.table("weights")))
    with open(model.path / "weights", "rb") as file:
        # A whole first chunk makes the worker ask for more than this reader waits for.
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        assert errno_of(os.pread, file.fileno(), MIB, 0) == errno.EIO

    def is_quiet():
        seen = len(node.proxy.requests)
        time.sleep(0.5)
        return len(node.proxy.requests) == seen

    wait_until(is_quiet, timeout=10)


def test_an_org_that_was_used_is_not_waited_for_and_goes_once_it_is_gone(own_node):
    node, model = own_node, own_node.add(FILES)
    node.start("--refresh-interval", 1)
    assert model.path.exists()
    time.sleep(1)  # so that the kernel asks again
    node.proxy.fault = always("stall", "list-type")
    assert model.read() == "ok"
    node.proxy.calm()
    node.store.store.delete(f"refs/models/{model.ref}/main")
    wait_until(lambda: not (node.path / "models/org0").exists())
    node.proxy.fault = always("slow")
    for _ in range(10):
        assert not (node.path / "models/org0").exists()
        time.sleep(0.2)


def test_a_name_that_cannot_be_looked_up_is_an_error_and_is_not_remembered(node):
    faults = {}
    for fault in (401, 403, 404, 429, 503, "reset", "html", "junk"):
        model = node.add({"f": 9})
        faults[model.ref.split("/")[0]] = fault, model.path / "f"
    for fault in (403, 500, "flip"):
        model = node.add({"f": 9})
        faults[model.id] = fault, node.path / "snapshots" / model.id / "f"
    org = node.add({"f": 9}).ref.split("/")[0]
    faults[org] = 403, node.path / f"hub/models--{org}--model/refs/main"
    node.proxy.fault = lambda method, path: next(
        (fault for word, (fault, _) in faults.items() if re.search(rf"{word}(?!\d)", path)), None
    )
    paths = [path for _, path in faults.values()]
    with ThreadPoolExecutor(len(paths)) as pool:
        assert set(pool.map(lambda path: errno_of(os.stat, path), paths)) == {errno.EIO}
    node.proxy.calm()
    for path in paths:
        wait_until(lambda path=path: errno_of(os.stat, path) != errno.EIO, timeout=90)
        assert path.read_bytes()
