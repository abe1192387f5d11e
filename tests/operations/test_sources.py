"""Sources change under a running mount."""

from concurrent.futures import ThreadPoolExecutor

from operations.rig import Listener, cat, model, put, size_of

from modelcache.sources import open_store
from support import MIB, blob_path, cli_error, wait_until


def listed(node):
    return [(source["id"], source["state"]) for source in node.count("sources")]


def test_a_new_volume_takes_write_through_and_reads_at_once(own_node, disk):
    node, files = own_node, model(1)
    snapshot = node.put(files, "org/model")
    node.start()
    added = node.json("source", "add", disk.path.name, cwd=disk.path.parent)
    assert (added["id"], added["location"], added["state"]) == (1, str(disk.path), "disabled")
    disk.attach()
    wait_until(lambda: listed(node) == [(0, "active"), (1, "active")])
    node.client.prefetch("org/model")
    wait_until(lambda: all(blob_path(disk.path, data).exists() for data in files.values()))
    node.client.evict(snapshot)
    node.cli("source", "remove", 1)
    assert node.client.add_source(str(disk.path))["state"] == "active"
    listener, before = Listener(node), node.count("network_bytes")
    node.client.prefetch(snapshot)
    assert (node.count("network_bytes"), node.count("volume_bytes")) == (before, size_of(files))
    assert {event["network_bytes"] for event in listener.until(snapshot, "ON_DISK")} == {0}


def test_ids_only_grow_and_changes_survive_the_worker(own_node, tmp_path):
    node, files, second = own_node, model(1), tmp_path / "second"
    put(open_store(str(second)), tmp_path, files, "org/elsewhere")
    node.start()
    assert node.json("source", "add", second, "--kind", "origin")["id"] == 1
    assert node.client.add_source(f"{second}/", "origin")["id"] == 1
    for id in (1, 1, 0):
        node.client.remove_source(id)
    node.restart_worker()
    assert node.json("source", "list") == []
    assert node.count("problems") == ["there is no origin"]
    assert "no_origin" in node.cli("doctor", "--json", check=False).stdout
    for arguments, words in {
        ("remove", 2): "never been a source 2",
        ("add", "s3://bucket"): "--kind origin",
        ("add", node.cache / "inside"): "overlaps",
        ("add", "ftp://host/path"): "is not a directory",
    }.items():
        assert words in cli_error("source", *arguments, "--run-dir", node.run_dir)
    node.cli("source", "remove", 0)
    assert node.client.add_source(str(second), "origin")["id"] == 2
    assert node.client.add_source(node.remote.location, "origin")["id"] == 3
    node.restart_worker()
    assert listed(node) == [(2, "active"), (3, "active")]
    assert cat(node.path / "models/org/elsewhere/main/weights") == files["weights"]


def test_removal_drains_and_readers_notice_nothing(own_node):
    node, files = own_node, model(1, 20 * MIB)
    snapshot = node.put(files, "org/model")
    path = node.start().file(snapshot)
    with ThreadPoolExecutor(1) as pool:
        with node.remote.failing("stall"):
            reader = pool.submit(cat, path)
            node.remote.wait_for_a_fault()
            remove = ["source", "remove", 0, "--timeout", 0.2, "--run-dir", node.run_dir]
            assert "still draining" in cli_error(*remove)
            assert listed(node) == [(0, "draining")]
            assert node.metrics()["modelcache_sources", "origin", "draining"] == 1
        node.client.remove_source(0)
        assert listed(node) == [] and not reader.done()
        node.client.add_source(node.remote.location, "origin")
        assert reader.result(60) == files["weights"]
