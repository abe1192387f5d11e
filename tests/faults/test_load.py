"""Many readers at once, in the smallest tier."""

import os

from faults import soak
from faults.rig import always, shards

from support import MIB, require, wait_until
from support.cgroups import memory_cgroup, parent_cgroup
from support.programs import ask
from support.watch import most_fetched


def test_16_processes_on_150_shards_peak_under_four_fifths_of_256_mib(own_node):
    require(parent_cgroup(), "a memory cgroup")
    # More than the cap in all, so that buffering the model would not pass.
    model, peak = own_node.add(shards(150, 2 * MIB + 1)), 0
    with memory_cgroup(256 * MIB) as group:
        own_node.start("--gpus", 0, prefix=group.prefix)
        names = list(model.files)
        # Each maps every shard and reads its own share, as the ranks of one job do.
        readers = [model.reader(*names, way="share", seed=rank) for rank in range(16)]

        def have_ended():
            nonlocal peak
            peak = max(peak, group.unreclaimable())
            return all(reader.poll() is not None for reader in readers)

        wait_until(have_ended, timeout=150)
        assert [reader.outcome() for reader in readers] == ["ok"] * 16
        assert (group.oom_kills(), own_node.times_served()) == (0, 1)
        assert peak / MIB < 0.8 * 256
        own_node.stop()


def test_32_cold_readers_of_one_file_the_first_of_them_killed(node):
    model = node.add({"weights": 8 * MIB})
    before = node.status()
    node.proxy.fault = always("stall", model.digest("weights"))
    first = model.reader()
    wait_until(lambda: node.proxy.injected)
    others = [model.reader(way=("read", "load")[n % 2], seed=n) for n in range(31)]
    wait_until(lambda: node.status()["opens"]["miss"] == before["opens"]["miss"] + 32)
    first.kill()
    assert first.outcome() == "SIGKILL"
    node.proxy.calm()
    assert [reader.outcome() for reader in others] == ["ok"] * 31
    after = node.status_after(before["network_bytes"] + 8 * MIB)
    allowed = most_fetched(8 * MIB, after["retries"] - before["retries"])
    assert 8 * MIB <= after["network_bytes"] - before["network_bytes"] <= allowed


def test_a_tag_moves_under_an_open_file_that_is_not_yet_fetched(own_node):
    node = own_node.start("--refresh-interval", 1)
    old = node.add({"weights": 6 * MIB})
    with (old.path / "weights").open("rb", buffering=0) as file:
        head = file.read(100)
        new = node.add({"weights": 5 * MIB}, old.ref, move=True)
        # This process has begun to load the old version, so only another sees the move.
        wait_until(lambda: ask("os.path.getsize(path)", path=new.path / "weights") == 5 * MIB)
        assert new.read() == "ok"
        assert head + file.read() == old.files["weights"]


def test_a_short_soak_ends_at_its_baseline(s3, tmp_path):
    require(os.geteuid() == 0 and parent_cgroup(), "root and a memory cgroup")
    report = soak.run(s3, tmp_path, seconds=6, seed=1)
    assert report["reads"] and report["origin_faults"] and report["disk_faults"]
    assert report["killed_fetchers"]
