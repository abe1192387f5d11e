import pytest
from operations.rig import model, size_of, tree_of

import modelcache
from modelcache.errors import Conflict, NotFound
from support import wait_until


def test_path_and_prefetch(node, monkeypatch):
    files, seen = model("api"), []
    directory = node.path / "snapshots" / node.put(files, "api/model")
    assert modelcache.path("api/model", run_dir=node.run_dir) == directory
    assert not node.is_local("api/model")
    monkeypatch.setenv("MODELCACHE_RUN_DIR", str(node.run_dir))
    assert modelcache.prefetch("api/model", progress=lambda *now: seen.append(now)) == directory
    assert node.is_local("api/model") and seen[0] == (0, size_of(files))
    with pytest.raises(NotFound):
        modelcache.path("api/absent")


def test_pinned_renews_its_lease_nests_and_always_lets_go(node):
    files = model("pinned")
    node.put(files, "api/pinned")
    pinned = modelcache.pinned("api/pinned", run_dir=node.run_dir, lease=3)
    with pytest.raises(ZeroDivisionError), pinned as directory:
        assert node.is_local("api/pinned") and tree_of(directory) == files
        first = node.count("pins")[0]["expires"]
        wait_until(lambda: any(pin["expires"] > first for pin in node.count("pins")))
        with modelcache.pinned("api/pinned", run_dir=node.run_dir):
            pass
        with pytest.raises(Conflict, match="python-"):
            node.client.evict("api/pinned")
        raise ZeroDivisionError
    assert node.count("pins") == []
