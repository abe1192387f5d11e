"""An origin that is gone, or refuses the keys."""

import errno
import os
import shutil
import urllib.request
from pathlib import Path

import pytest
from faults.rig import Node, always, errno_of

from support import MIB, free_port, wait_until

FILES = {"config.json": 700, "weights": 3 * MIB + 5}


def origin_problem(node):
    return node.status()["sources"][0]["problem"]


def stalled_faults(reader):
    """The threads that are blocked outside any system call."""
    calls = Path(f"/proc/{reader.pid}/task").glob("*/syscall")
    return sum(call.read_text().startswith("-1 ") for call in calls)


def test_500_page_faults_on_a_dead_origin(own_node):
    node, address = own_node, f"127.0.0.1:{free_port()}"
    warm, cold = node.add(FILES), node.add({f"{n}.bin": 6 * MIB for n in range(10)})
    node.start("--gpus", 0, "--metrics-address", address)
    warm.prefetch()
    assert cold.path.exists()
    node.proxy.fault = always("stall")
    readers = [cold.reader(f"{n}.bin", way="fault", seed=n) for n in range(10)]
    wait_until(lambda: sum(map(stalled_faults, readers)) == 500, "500 stalled faults", 90)

    assert warm.read() == warm.read(way="load") == "ok"
    assert sorted(os.listdir(cold.path)) == sorted(cold.files)
    assert errno_of(os.stat, cold.path / "absent") == errno.ENOENT
    assert sorted(os.listdir(node.path / "models")) == ["org0", "org1"]
    assert urllib.request.urlopen(f"http://{address}/healthz", timeout=30).status == 200
    for reader in readers[:4]:
        reader.kill()
        assert reader.outcome() == "SIGKILL"
    assert sum(map(stalled_faults, readers[4:])) == 300

    node.proxy.calm()
    assert [reader.outcome() for reader in readers[4:]] == ["ok"] * 6
    assert node.times_served() == 1


@pytest.mark.parametrize("fault", ["stall", 503])
def test_a_read_gives_up_after_the_timeout_and_works_again_later(own_node, fault):
    model = own_node.add(FILES)
    model.by_id = True  # so short a timeout could also end a ref's refresh
    own_node.start("--read-timeout", 2)
    wait_until(lambda: errno_of(os.stat, model.path) is None)
    own_node.proxy.fault = always(fault, "/blobs/")
    readers = [model.reader(name, way=way) for name in FILES for way in ("read", "load")]
    assert [reader.outcome() for reader in readers] == ["EIO", "SIGBUS"] * 2
    own_node.wait_for_log("no progress for 2 s")
    own_node.proxy.calm()
    wait_until(lambda: model.read() == "ok")


@pytest.mark.parametrize("fault", [401, "stall"])
def test_a_node_that_starts_in_an_outage_serves_what_it_has(own_node, fault):
    node = own_node
    cached, other = node.add(FILES), node.add(FILES)
    node.start()
    cached.prefetch()
    node.stop()
    node.proxy.fault = always(fault)
    node.start()
    assert cached.read() == "ok"
    hub = node.path / "hub/models--org0--model"
    config = hub / "snapshots" / (hub / "refs/main").read_text() / "config.json"
    assert config.read_bytes() == cached.files["config.json"]
    wait_until(lambda: node.status()["degraded"])
    assert node.status()["healthy"]
    if fault == 401:
        assert "check the credentials" in origin_problem(node)
        assert other.read() == "EIO"
    node.proxy.calm()
    wait_until(lambda: other.read() == "ok")


def test_keys_that_expire_mid_read_are_replaced_from_the_credentials_file(own_node, tmp_path):
    node, credentials = own_node, tmp_path / "credentials"

    def issue(key):
        credentials.write_text(f"[default]\naws_access_key_id={key}\naws_secret_access_key=dummy\n")
        node.proxy.valid_keys = {key}

    def expire_at_the_first_chunk(method, path):
        if model.digest("weights") in path and "old" in node.proxy.valid_keys:
            node.proxy.valid_keys = set()

    model = node.add({"weights": 24 * MIB})
    issue("old")
    environment = {k: v for k, v in os.environ.items() if "ACCESS_KEY" not in k}
    node.start(env=environment | {"AWS_SHARED_CREDENTIALS_FILE": str(credentials)})
    node.proxy.fault = expire_at_the_first_chunk
    reader = model.reader()
    wait_until(lambda: 401 in dict(node.proxy.injected), "a refusal")
    credentials.write_text("[default]\naws_access_key_id=new\n")  # caught halfway
    wait_until(lambda: "Partial credentials" in (origin_problem(node) or ""))
    assert reader.poll() is None
    issue("new")
    assert reader.outcome() == "ok"


def test_a_directory_origin_that_vanishes_is_an_outage_and_not_an_empty_store(tmp_path):
    with Node(tmp_path) as node:
        known, unknown = node.add(FILES), node.add(FILES)
        node.start("--refresh-interval", 1)
        assert known.path.exists()
        away = shutil.move(node.origin, tmp_path / "away")
        node.origin.mkdir()
        reader = known.reader()
        assert unknown.read() == "EIO"
        wait_until(lambda: node.status()["retries"])
        assert "store.json" in origin_problem(node)
        away.replace(node.origin)
        assert reader.outcome() == "ok"
        wait_until(lambda: unknown.read() == "ok")
