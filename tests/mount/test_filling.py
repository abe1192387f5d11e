"""The fill order and the scheduler, seen through a mount."""

import mmap
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from modelcache.keeper.mounting import READAHEAD
from support import MIB, blob_path, flip_byte, noise, wait_until
from support.disks import Disk
from support.mounts import Mount
from support.watch import most_fetched, settled_network_bytes


def shards(count, size, stem="model-{:05}-of-{:05}.safetensors"):
    return {stem.format(n + 1, count): noise(stem.format(n, count), size) for n in range(count)}


@pytest.fixture
def volume(tmp_path):
    with Disk(tmp_path / "volume") as disk:
        yield disk


def test_many_readers_cause_one_fetch_a_chunk(s3_mount):
    data = noise(1, 70 * MIB + 5)
    path = s3_mount.publish({"weights": data}) / "weights"
    s3_mount.start()
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(lambda _: path.read_bytes() == data, range(8)))
    wait_until(blob_path(s3_mount.cache, data).exists)
    status = s3_mount.status()
    assert len(data) <= status["network_bytes"] <= most_fetched(len(data), status["retries"])


def test_a_header_peek_fetches_little(mount):
    files = shards(3, 40 * MIB)
    snapshot = mount.publish(files)
    mount.start()
    for name, data in files.items():
        with (snapshot / name).open("rb", buffering=0) as file:
            assert file.read(65536) == data[:65536]
    assert settled_network_bytes(mount) <= 3 * 4 * MIB
    for name, data in files.items():
        with (snapshot / name).open("rb") as file:
            assert mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)[:8] == data[:8]
    assert settled_network_bytes(mount) <= 3 * READAHEAD


def test_a_large_first_read_fetches_one_window_and_no_more(mount):
    data = noise(9, 40 * MIB)
    path = mount.publish({"weights": data}) / "weights"
    mount.start()
    with path.open("rb", buffering=0) as file:
        assert file.read(MIB) == data[:MIB]
    assert settled_network_bytes(mount) == READAHEAD


def test_real_reading_fetches_the_blob_and_its_siblings_but_no_other_format(mount):
    wanted, other = shards(3, 40 * MIB), shards(3, 2 * MIB, "pytorch_model-{:05}-of-{:05}.bin")
    snapshot = mount.publish(wanted | other)
    mount.start()
    with (snapshot / "model-00002-of-00003.safetensors").open("rb") as file:
        file.read(20 * MIB)
    for data in wanted.values():
        wait_until(blob_path(mount.cache, data).exists)
    assert settled_network_bytes(mount) == 3 * 40 * MIB


def test_small_files_come_together(mount):
    files = {f"part/{n}.json": noise(n, 3000) for n in range(30)}
    snapshot = mount.publish(files | {"weights": noise("w", 5 * MIB)})
    mount.start()
    assert (snapshot / "part/17.json").read_bytes() == files["part/17.json"]
    for data in files.values():
        wait_until(blob_path(mount.cache, data).exists)
    assert settled_network_bytes(mount) == 30 * 3000


def test_a_partial_blob_is_resumed_after_a_restart(mount):
    data = noise(2, 30 * MIB + 1)
    path = mount.publish({"weights": data}) / "weights"
    mount.start()
    with path.open("rb", buffering=0) as file:
        for offset in (0, 7 * MIB, 30 * MIB):
            os.pread(file.fileno(), 100, offset)
    before = settled_network_bytes(mount)
    mount.stop()
    mount.start()
    assert path.read_bytes() == data
    assert before > 0
    assert settled_network_bytes(mount) == len(data) - before


def test_the_cache_stays_in_its_bound_and_drops_the_least_recently_used(mount):
    files = {name: noise(name, 10 * MIB) for name in "abcd"}
    snapshot = mount.publish(files)
    mount.start("--cache-size", "32Mi")
    for name in "abcad":
        assert (snapshot / name).read_bytes() == files[name]
        wait_until(blob_path(mount.cache, files[name]).exists)
    assert [name for name in files if blob_path(mount.cache, files[name]).exists()] == [*"acd"]
    on_disk = sum(path.stat().st_blocks * 512 for path in mount.cache.glob("*/**/*"))
    assert mount.status()["cache"]["used_bytes"] == pytest.approx(on_disk, rel=0.01)
    assert on_disk <= 32 * MIB


def test_an_origin_fill_warms_the_volume_for_the_next_node(s3_mount, volume, tmp_path):
    files = {"weights": noise(3, 25 * MIB), "config.json": b"{}"}
    snapshot = s3_mount.publish(files)
    s3_mount.start("--volume", volume.attach())
    for name, data in files.items():
        assert (snapshot / name).read_bytes() == data
        wait_until(blob_path(volume.path, data).exists)
        assert blob_path(volume.path, data).read_bytes() == data
    with Mount(tmp_path / "second", s3_mount.origin_flags) as second:
        second.start("--volume", volume.path)
        for name, data in files.items():
            assert (second.path / "models/org/model/main" / name).read_bytes() == data
        status = second.status()
    assert (status["network_bytes"], status["volume_bytes"]) == (0, 25 * MIB + 2)


@pytest.mark.parametrize("size", [1000, 9 * MIB])
def test_a_wrong_volume_blob_falls_through_and_is_repaired(mount, volume, size):
    data = noise(4, size)
    path = mount.publish({"weights": data}) / "weights"
    copy = blob_path(volume.attach(), data)
    copy.parent.mkdir(parents=True)
    copy.write_bytes(data)
    flip_byte(copy, size // 2)
    mount.start("--volume", volume.path)
    assert path.read_bytes() == data
    wait_until(lambda: copy.read_bytes() == data, "the repair")
    assert mount.status()["corrupt_chunks"] >= 1


def test_a_volume_is_used_only_while_it_is_a_mount_point(mount, volume):
    first, second = noise(5, 2 * MIB), noise(6, 2 * MIB)
    snapshot = mount.publish({"first": first, "second": second})
    mount.start("--volume", volume.path)
    assert (snapshot / "first").read_bytes() == first
    wait_until(blob_path(mount.cache, first).exists)
    assert [source["state"] for source in mount.status()["sources"]] == ["active", "disabled"]
    assert "not a mount point" in mount.log.read_text()
    assert not os.listdir(volume.path)
    volume.attach()
    wait_until(lambda: mount.status()["sources"][1]["state"] == "active")
    assert (snapshot / "second").read_bytes() == second
    wait_until(blob_path(volume.path, second).exists)


@pytest.mark.parametrize("size", [1000, 5 * MIB])
def test_a_byte_flipped_in_the_cache_is_fetched_again(mount, size):
    data = noise(7, size)
    path = mount.publish({"weights": data}) / "weights"
    mount.start().cli("prefetch", "org/model")
    flip_byte(blob_path(mount.cache, data), size // 2)
    mount.restart_worker()  # or a small file would come from its memory
    assert path.read_bytes() == data
    assert mount.status()["corrupt_chunks"] >= 1


@pytest.mark.parametrize("size", [1000, 5 * MIB])
def test_a_byte_flipped_in_the_origin_is_an_error(mount, size):
    data = noise(8, size)
    path = mount.publish({"weights": data}) / "weights"
    flip_byte(blob_path(mount.origin, data), size // 2)
    mount.start()
    with pytest.raises(OSError, match="Input/output error"):
        path.read_bytes()
    assert not blob_path(mount.cache, data).exists()
    flip_byte(blob_path(mount.origin, data), size // 2)
    assert path.read_bytes() == data
