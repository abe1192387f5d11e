"""prefetch, pin, unpin and evict, and what eviction leaves alone."""

import mmap
import os
import pty
import re
import subprocess
import termios
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from operations.rig import cat, model, size_of

from modelcache.errors import Conflict, Invalid, NoRoom, NotFound
from support import MIB, MODELCACHE, blob_path, cli_error, flip_byte, noise, wait_until
from support.disks import wipe
from support.watch import most_fetched


def refused(node, *arguments):
    return cli_error(*arguments, "--run-dir", node.run_dir)


def test_prefetch_makes_all_local_and_evict_undoes_it(node):
    files = model("prefetch") | {"empty": b""}
    snapshot, before = node.put(files, "pins/basic"), node.count("network_bytes")
    done = node.json("prefetch", "pins/basic")
    assert (done["snapshot"], done["local_bytes"]) == (snapshot, size_of(files))
    assert blob_path(node.cache, files["weights"]).read_bytes() == files["weights"]
    fetched = node.count("network_bytes")
    assert fetched - before >= size_of(files)
    with node.remote.failing(500):
        node.client.prefetch(snapshot)
        assert cat(node.file(snapshot)) == files["weights"]
    assert node.count("network_bytes") == fetched
    wait_until(lambda: node.client.evict(snapshot)["local_bytes"] == 0, "the release")
    node.client.prefetch(snapshot)
    assert node.json("evict", "pins/basic")["freed_bytes"] >= size_of(files)
    assert not blob_path(node.cache, files["weights"]).exists()
    assert node.client.evict(snapshot)["freed_bytes"] == 0


def test_prefetch_replaces_a_blob_that_was_damaged_or_removed(node):
    files = model("mend")
    node.client.prefetch(snapshot := node.put(files, "pins/mend"))
    weights, config = (blob_path(node.cache, data) for data in files.values())
    flip_byte(weights, MIB)
    config.unlink()
    node.client.prefetch(snapshot)
    assert [weights.read_bytes(), config.read_bytes()] == list(files.values())


def test_progress_is_shown_on_a_terminal_only(node):
    node.put(model("bar"), "pins/bar")
    leader, follower = pty.openpty()
    termios.tcsetwinsize(follower, (24, 80))
    command = [*MODELCACHE, "prefetch", "pins/bar", "--run-dir", node.run_dir]
    subprocess.run(command, stderr=follower, stdout=subprocess.DEVNULL, check=True, timeout=60)
    assert b"prefetch:" in os.read(leader, 4096)
    os.close(leader), os.close(follower)
    assert node.cli("prefetch", "pins/bar").stderr == ""


def test_each_owner_holds_a_pin_of_their_own(node):
    snapshot = node.put(model("owners"), "pins/owners")
    assert node.json("pin", "pins/owners", "--owner", "job 1")["complete"]
    node.client.pin(snapshot, "job 2")
    assert "'job 1'" in refused(node, "evict", "pins/owners")
    assert "--owner" in refused(node, "unpin", "pins/owners")
    assert node.json("unpin", snapshot, "--owner", "job 1")["other_owners"] == ["job 2"]
    with pytest.raises(Conflict, match="job 2"):
        node.client.evict(snapshot)
    assert node.client.unpin("pins/owners", "job 2")["removed"]
    assert "was not pinned" in node.cli("unpin", "pins/owners").stdout
    assert node.client.evict(snapshot)["local_bytes"] == 0


def test_a_pin_expires(node):
    snapshot = node.put(model("expiry"), "pins/expiry")
    node.cli("pin", "pins/expiry", "--expires-in", "1h")
    assert node.count("pins")[0]["expires"] == pytest.approx(time.time() + 3600, abs=120)
    node.client.pin("pins/expiry", expires_in=0.5, wait=False)
    wait_until(lambda: not node.count("pins"))
    assert node.client.evict(snapshot)["freed_bytes"]


def test_a_pin_stays_on_its_snapshot_when_the_ref_moves(node):
    old = node.put(model("old"), "pins/moving")
    node.client.pin("pins/moving")
    new = node.put(model("new"), "pins/moving", move=True)
    assert node.client.resolve("pins/moving")["snapshot"] == new
    assert [pin["snapshot"] for pin in node.count("pins")] == [old]
    assert {"ref": None, "snapshot": old, "pinned": True}.items() <= node.client.refs()[-1].items()
    node.client.pin("pins/moving")
    assert [pin["snapshot"] for pin in node.count("pins")] == [new]


def test_a_pin_that_cannot_fit_is_refused_up_front_counting_only_missing_bytes(node):
    base = {"weights": noise("base", 30 * MIB)}
    node.put(base, "pins/base")
    node.put(base | {"adapter": noise("adapter", 10 * MIB)}, "pins/tuned")
    node.put(base | {"other": noise("other", 20 * MIB)}, "pins/large")
    node.client.pin("pins/base")
    before = node.count("network_bytes")
    message = refused(node, "pin", "pins/large")
    assert re.search(r"needs 20\.\d+ MiB more.* 48 MiB can free 17\.9\d* MiB", message), message
    with pytest.raises(NoRoom):
        node.client.prefetch("pins/large")
    assert node.count("network_bytes") == before
    assert node.client.pin("pins/tuned")["local_bytes"] == 40 * MIB
    assert [pin["ref"] for pin in node.count("pins")] == ["pins/base:main", "pins/tuned:main"]


def test_eviction_takes_the_least_recently_used_and_spares_pinned_and_open_blobs(node):
    names = ["pinned", "open", "used", "idle", "new"]
    data = {name: noise(f"lru {name}", 11 * MIB) for name in names}
    ids = {name: node.put({"weights": data[name]}, f"lru/{name}") for name in names}
    node.client.pin(ids["pinned"])
    node.client.prefetch(ids["open"])
    with open(node.file(ids["open"]), "rb") as held:
        node.client.prefetch(ids["used"])
        node.client.prefetch(ids["idle"])
        assert cat(node.file(ids["used"])) == data["used"]
        node.client.prefetch(ids["new"])
        assert [name for name in names if not node.is_local(ids[name])] == ["idle"]
        assert "11 MiB is in use" in node.cli("evict", "lru/open").stdout
        assert held.read() == data["open"]
    cache = node.count("cache")
    assert cache["used_bytes"] <= cache["limit_bytes"]


def test_eviction_does_not_disturb_a_mapping(node):
    files = model("mapped", 9 * MIB)
    node.client.prefetch(snapshot := node.put(files, "pins/mapped"))
    with open(node.file(snapshot), "rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    with mapping:
        node.client.evict(snapshot)
        assert mapping[:] == files["weights"]


def test_a_model_larger_than_the_cache_reads_correctly_beside_a_pin(node):
    large = noise("larger", 60 * MIB)
    node.client.pin(kept := node.put(model("kept"), "pins/kept"))
    assert cat(node.file(node.put({"weights": large}, "pins/larger"))) == large
    assert node.is_local(kept)


def test_a_prefetch_outlasts_the_worker_and_is_shared_by_those_who_wait(node):
    files = model("restart")
    snapshot = node.put(files, "pins/restart")
    with ThreadPoolExecutor(20) as pool:
        with node.remote.failing("stall"):
            command = node.background("prefetch", snapshot)
            calls = [pool.submit(node.client.prefetch, snapshot) for _ in range(20)]
            node.remote.wait_for_a_fault()
            with pytest.raises(Conflict, match="being prefetched"):
                node.client.evict(snapshot)
            node.restart_worker()
        assert all(call.result(60)["complete"] for call in calls)
    assert command.wait(60) == 0
    assert node.count("network_bytes") <= most_fetched(size_of(files), node.count("retries"))


def test_an_interrupted_prefetch_lets_go(node):
    snapshot = node.put(model("interrupted"), "pins/interrupted")

    def can_evict():
        with suppress(Conflict):
            return node.client.evict(snapshot)

    with node.remote.failing("stall"):
        command = node.background("prefetch", snapshot)
        node.remote.wait_for_a_fault()
        assert not can_evict()
        command.kill()
        wait_until(can_evict)


def test_a_pin_can_fill_in_the_background(node):
    snapshot = node.put(model("background"), "pins/background")
    with node.remote.failing("stall"):
        assert not node.json("pin", snapshot, "--no-wait")["complete"]
    wait_until(lambda: node.is_local(snapshot))


def test_pins_survive_a_new_mount_and_a_wiped_cache_and_declared_ones_follow_the_settings(
    own_node, tmp_path
):
    node, config = own_node, tmp_path / "config.toml"
    manual, declared = node.put(model(1), "org/manual"), node.put(model(2), "org/declared")
    config.write_text('pin = ["org/declared", "org/absent"]\nrefresh-interval = 1\n')
    node.start("--config", config).cli("pin", "org/manual")
    wait_until(lambda: node.is_local(declared))
    assert "`pin` setting" in refused(node, "unpin", "org/declared", "--owner", "settings")
    moved = node.put(model(3), "org/declared", move=True)
    wait_until(lambda: {pin["snapshot"] for pin in node.count("pins")} == {manual, moved})
    node.stop()
    wipe(node.cache)
    node.start("--refresh-interval", 1, "--eviction", "largest")
    assert [pin["snapshot"] for pin in node.count("pins")] == [manual]
    wait_until(blob_path(node.cache, model(1)["weights"]).exists)

    sizes = {"small": 8, "large": 24, "new": 16}
    ids = {name: node.put({"w": noise(name, size * MIB)}, name) for name, size in sizes.items()}
    for id in ids.values():
        node.client.prefetch(id)
    assert [name for name in ids if not node.is_local(ids[name])] == ["large"]


def test_mistakes_are_one_line(node):
    node.put(model("mistakes"), "pins/mistakes")
    assert "doctor" in refused(node, "prefetch", "pins/absent")
    assert "org/name" in refused(node, "pin", "a/b/c/d")
    assert "duration" in refused(node, "pin", "pins/mistakes", "--expires-in", "soon")
    with pytest.raises(NotFound, match="no snapshot"):
        node.client.evict("0" * 64)
    for options in ({"owner": ""}, {"owner": "a\nb"}, {"owner": "\udcff"}, {"expires_in": 0}):
        with pytest.raises(Invalid):
            node.client.pin("pins/mistakes", **options)
    assert node.count("pins") == []
