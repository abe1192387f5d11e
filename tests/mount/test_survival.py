"""The mount outlives its processes. `scripts/test-old-kernel` runs this on Linux 6.1 too."""

import errno
import json
import mmap
import os
import platform
import random
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from modelcache.daemon.supervisor import HANG_SECONDS
from modelcache.host import describe_process, mount_at
from modelcache.keeper import protocol
from support import MIB, REPO, blob_path, cli_error, noise, require, wait_until, write_tree
from support.cgroups import memory_cgroup, parent_cgroup
from support.disks import wipe
from support.programs import fetchers_of, kill_fetchers, with_hook

HAS_RESEND = tuple(map(int, platform.release().split(".")[:2])) >= (6, 9)
ALL_WAYS = ["kept_read", "kept_mmap", "open_read", "open_read", "open_mmap", "stat", "listdir"]
# Without resend, the kernel retries only what goes through the page cache.
PAGE_CACHE_WAYS = ["kept_read", "kept_mmap"] * 2
CRASH_WAYS = ALL_WAYS if HAS_RESEND else PAGE_CACHE_WAYS
# Smaller than the files, so that some reads are always cold and some warm.
SMALL_CACHE = ("--cache-size", "40Mi")


@contextmanager
def readers(mount, ways):
    """Processes that read all the while, one of them through another namespace's bind mount."""
    files = {f"file-{n}": noise(n, 6 * MIB + n) for n in range(10)}
    source = write_tree(mount.root / "truth", files)
    served, inside = mount.publish(files), mount.root / "container/volume"
    inside.mkdir(parents=True)
    reader = [sys.executable, REPO / "tests/support/reader.py"]
    commands = [[*reader, way, served, source, seed] for seed, way in enumerate(ways)]
    if os.geteuid() == 0:
        contain = ["unshare", "-m", "sh", "-c", 'mount --bind "$0" "$1" && shift && exec "$@"']
        commands.append([*contain, served, inside, *reader, ways[-3], inside, source, "bind"])
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen(list(map(str, command)), **pipes) for command in commands]
    try:
        assert [process.stdout.readline() for process in processes] == ["ready\n"] * len(processes)
        for process in processes if not HAS_RESEND else ():
            os.setpriority(os.PRIO_PROCESS, process.pid, 15)  # or an emulated worker never starts
        yield processes
        reports = [process.communicate(timeout=60)[0] for process in processes]
        assert [process.returncode for process in processes] == [0] * len(processes)
        print(*reports, sep="")
        assert all(json.loads(report)["operations"] for report in reports)
    finally:
        for process in processes:
            process.kill()


def hiding_kernel_features(root):
    """An environment in which the keeper sees neither resend nor passthrough."""
    hook = "from modelcache.keeper import abi; abi.HAS_RESEND = abi.HAS_PASSTHROUGH = 0"
    return with_hook(root, hook)


def catch_up(processes):
    """Wait until each reader has got past the operation that it is in."""
    for process in processes:
        print(file=process.stdin, flush=True)
    assert [process.stdout.readline() for process in processes] == ["ready\n"] * len(processes)


@pytest.mark.skipif(not HAS_RESEND, reason="needs Linux 6.9")
def test_readers_ride_out_fifty_kills_of_the_worker(mount):
    chance = random.Random(1)
    mount.start(*SMALL_CACHE)
    with readers(mount, ALL_WAYS):
        for _ in range(50):
            time.sleep(chance.uniform(0, 0.3))
            mount.restart_worker()


def test_readers_ride_out_kills_of_the_fetchers(s3_mount):
    mount, chance = s3_mount, random.Random(3)
    worker = mount.start(*SMALL_CACHE).worker_pid
    with readers(mount, ALL_WAYS) as processes:
        for _ in range(10):
            wait_until(lambda: kill_fetchers(worker), "a fetcher to kill", timeout=60)
            time.sleep(chance.uniform(0, 0.3))
        catch_up(processes)
    assert (mount.worker_pid, mount.status()["read_errors"]) == (worker, 0)


def test_an_idle_node_keeps_one_unused_fetcher_which_ends_with_its_worker(s3_mount):
    mount, data = s3_mount, noise(4, 8 * MIB)
    path = mount.publish({"file": data}) / "file"
    hook = "from modelcache.transfer import pool; pool._IDLE_SECONDS = 0.3"
    worker = mount.start(env=with_hook(mount.root, hook)).worker_pid
    (standby,) = wait_until(lambda: fetchers_of(worker), "the standby")
    time.sleep(1)
    assert fetchers_of(worker) == [standby]
    assert path.read_bytes() == data

    def only_a_new_one():
        return len(found := fetchers_of(worker)) == 1 and standby not in found and found

    fetchers = wait_until(only_a_new_one, "a new standby")
    mount.restart_worker()
    # One that stayed would hold the kernel connection, and could answer beside the next worker.
    wait_until(lambda: not any(describe_process(pid, "cmdline") for pid in fetchers), "their end")


@pytest.mark.parametrize("features", ["all", "none"])
def test_an_upgrade_of_the_worker_is_invisible(mount, features):
    mount.start_keeper(env=None if features == "all" else hiding_kernel_features(mount.root))
    worker = mount.start_worker(*SMALL_CACHE)
    with readers(mount, ALL_WAYS):
        for passthrough in ("--passthrough", "--no-passthrough"):
            time.sleep(0.3)
            worker.terminate()
            assert worker.wait(60) == 0
            worker = mount.start_worker(*SMALL_CACHE, passthrough)
    assert features == "all" or "this kernel lacks it" in mount.log.read_text()


def test_without_resend_reads_and_mappings_ride_out_a_crash(mount):
    mount.start(*SMALL_CACHE, env=hiding_kernel_features(mount.root))
    with readers(mount, PAGE_CACHE_WAYS) as processes:
        for _ in range(4):
            time.sleep(0.2)
            mount.restart_worker()
            catch_up(processes)  # the kernel retries an operation once, not twice


def test_readers_ride_out_an_oom_kill_of_the_workers_cgroup(mount):
    require(parent_cgroup(), "a memory cgroup")
    mount.start_keeper()
    with memory_cgroup(256 * MIB) as group:
        worker = mount.start_worker(*SMALL_CACHE, prefix=group.prefix)
        with readers(mount, CRASH_WAYS):
            Path(f"/proc/{worker.pid}/oom_score_adj").write_text("1000")
            group.popen([sys.executable, "-c", "b'x' * (1 << 30)"]).wait(120)
            assert worker.wait(60) == -signal.SIGKILL
            assert group.oom_kills() >= 1
            mount.start_worker(*SMALL_CACHE, prefix=group.prefix)
            time.sleep(0.5)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM], ids=["kill", "upgrade"])
def test_a_new_keeper_gets_the_connection_back(mount, how):
    keeper = mount.start_keeper("--linger", 0)
    worker = mount.start_worker(*SMALL_CACHE)
    with readers(mount, ALL_WAYS):
        for _ in range(2):
            keeper.send_signal(how)
            keeper.wait(60)
            time.sleep(0.3)
            keeper = mount.start_keeper("--linger", 0)
            wait_until(lambda pid=keeper.pid: mount.status()["keeper_pid"] == pid, timeout=120)
        # Now the new keeper alone holds the connection.
        worker.terminate()
        worker.wait(60)
        mount.start_worker(*SMALL_CACHE)
        time.sleep(0.3)


def test_mount_restarts_its_keeper_and_a_hung_worker(mount):
    path = mount.publish({"file": b"content"}) / "file"
    mount.start()
    os.kill(keeper := mount.keeper_pid, signal.SIGKILL)
    wait_until(lambda: mount.status()["keeper_pid"] not in (keeper, None), timeout=120)
    mount.restart_worker(signal.SIGSTOP)
    assert path.read_bytes() == b"content"


def test_a_pause_of_all_three_processes_is_not_taken_for_a_hang(mount):
    mount.start()
    children = [mount.keeper_pid, mount.worker_pid]
    for pid in (*children, mount.process.pid):
        os.kill(pid, signal.SIGSTOP)
    time.sleep(HANG_SECONDS + 1)
    for pid in (mount.process.pid, *children):
        os.kill(pid, signal.SIGCONT)
        time.sleep(0.5)
    assert [mount.keeper_pid, mount.worker_pid] == children
    assert mount.status()["healthy"]


def test_sigterm_unmounts_even_while_a_file_is_open(mount):
    path = mount.publish({"file": b"content"}) / "file"
    mount.start()
    file = os.open(path, os.O_RDONLY)
    mount.process.terminate()
    assert mount.process.wait(60) == 0
    assert not mount_at(str(mount.path))
    with pytest.raises(OSError):
        os.read(file, 1)
    os.closerange(file, file + 1)


def test_unmounting_ends_the_command(mount):
    mount.start()
    subprocess.run(["fusermount3", "-u", mount.path], check=True)
    assert mount.process.wait(60) == 0


def test_a_dead_mount_is_cleared_and_a_live_one_refused(mount, tmp_path):
    path = mount.publish({"file": b"content"}) / "file"
    for process in (mount.start_keeper(), mount.start_worker()):
        process.kill()
        process.wait()
    with pytest.raises(OSError, match="not connected"):
        os.statvfs(mount.path)
    mount.start()
    assert "already uses" in cli_error("mount", mount.path, *mount.worker_flags)
    elsewhere = ("--run-dir", tmp_path / "other")
    assert "already a live mount" in cli_error("mount", mount.path, *mount.worker_flags, *elsewhere)
    assert "--run-dir" in cli_error("serve", *mount.worker_flags)
    assert "--cache-dir" in cli_error("serve", *mount.worker_flags, *elsewhere)
    assert path.read_bytes() == b"content"


def test_a_worker_that_cannot_start_leaves_no_mount(mount):
    flags = ("--cache-dir", mount.origin / "cache")
    assert "overlaps" in cli_error("mount", mount.path, *mount.worker_flags, *flags)
    assert not mount_at(str(mount.path))


def test_with_no_worker_readers_get_an_error_until_one_comes(mount):
    path = mount.publish({"file": b"content"}) / "file"
    mount.start_keeper("--read-timeout", 1)
    wait_until(lambda: mount_at(str(mount.path)), timeout=120)
    with pytest.raises(OSError) as failure:
        path.read_bytes()
    assert failure.value.errno == errno.EIO
    mount.start_worker()
    assert path.read_bytes() == b"content"


def test_killing_readers_never_stalls_the_worker(mount):
    data, chance = noise(1, 8 * MIB), random.Random(2)
    path = mount.publish({"file": data}) / "file"
    mount.start()
    worker = mount.worker_pid
    for _ in range(150):
        with subprocess.Popen(["dd", f"if={path}", "of=/dev/null", "iflag=direct", "bs=4k"]) as dd:
            time.sleep(chance.uniform(0, 0.01))
            dd.kill()
    # The control API answers on the same event loop, and asking it sends the kernel nothing.
    assert mount.status()["worker_pid"] == worker
    assert path.read_bytes() == data


def test_a_directory_stream_goes_on_after_a_crash(mount):
    files = {f"name-{number:04}": b"" for number in range(3000)}
    snapshot = mount.publish(files)
    mount.start()
    with os.scandir(snapshot) as entries:
        first = next(entries).name
        mount.restart_worker()
        assert sorted([first, *(entry.name for entry in entries)]) == sorted(files)


def test_a_mapping_outlives_the_worker_and_its_whole_cache(mount):
    data = noise(3, 5 * MIB)
    path = mount.publish({"file": data}) / "file"
    mount.start()
    with path.open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    wipe(mount.cache)
    mount.restart_worker()
    assert mapping[:] == data
    wait_until(blob_path(mount.cache, data).exists)


def test_the_keeper_is_small_and_its_socket_private_and_versioned(mount):
    keeper = mount.start_keeper()
    wait_until(lambda: mount_at(str(mount.path)), timeout=120)
    assert (mount.run_dir / protocol.KEEPER_SOCKET).stat().st_mode & 0o777 == 0o600
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as peer:
        with protocol.socket_address(mount.run_dir, protocol.KEEPER_SOCKET) as address:
            peer.connect(address)
        protocol.send(peer, {"op": "attach", "version": protocol.VERSION + 1})
        answer, connection = protocol.receive(peer)
    assert connection is None
    assert "protocol" in answer["error"]
    resident_pages = int(Path(f"/proc/{keeper.pid}/statm").read_text().split()[1])
    assert resident_pages * mmap.PAGESIZE < 16 * MIB
