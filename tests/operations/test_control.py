"""status, ls, path, health, metrics, and the control socket itself."""

import os
import re
import signal
import socket
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from operations.rig import CACHE_SIZE, cat, model, put, size_of

from modelcache.daemon.client import Client
from modelcache.errors import Conflict, Invalid, NotFound, Unavailable
from modelcache.keeper.protocol import socket_address
from modelcache.settings import Settings
from modelcache.sources import open_store
from support import (
    MIB,
    REPO,
    blob_path,
    cli,
    cli_error,
    cli_json,
    modules_loaded_by,
    noise,
    wait_until,
    write_tree,
)


def test_status_has_the_promised_fields_and_a_screen(node):
    node.client.pin(node.put(model("status"), "control/status"), "someone")
    status = node.status()
    assert status["healthy"] is True
    assert (status["worker_pid"], status["keeper_pid"]) == (node.worker_pid, node.keeper_pid)
    assert status["passthrough"] is (status["no_passthrough_reason"] is None)
    assert 0 < status["memory"]["used_bytes"] < status["memory"]["cap_bytes"] == 256 * MIB
    assert 3 * MIB < status["cache"]["used_bytes"] < status["cache"]["limit_bytes"] == CACHE_SIZE
    assert (status["mountpoint"], status["endpoint_url"]) == (str(node.path), node.remote.endpoint)
    origin = {"kind": "origin", "location": node.remote.location, "state": "active"}
    assert origin.items() <= status["sources"][0].items()
    screen = node.cli("status").stdout
    assert f"{node.path}: healthy" in screen and "of 48 MiB" in screen and "someone" in screen


def test_client_commands_import_nothing_heavy(node):
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    imported = re.findall(r"\| +(\w+)", node.cli("status", env=environment).stderr)
    assert "click" in imported
    assert not {"trio", "botocore", "httpx", "logging", "starlette", "tqdm"} & set(imported)
    assert not {"msgspec", "modelcache.api"} & modules_loaded_by("modelcache")


@pytest.mark.parametrize("command", ["status", "events", "ls", "path a/b", "source list"])
def test_with_no_mount_a_command_says_so(tmp_path, command):
    if command == "ls" and os.path.exists(Settings().origin):
        pytest.skip("this user has a default origin, which ls would list")
    assert "no mount is running" in cli_error(*command.split(), "--run-dir", tmp_path / "none")


def test_path_and_ls(node):
    files = model("ls") | {"empty": b""}
    snapshot = node.put(files, "control/ls:v/1")
    node.put(model("rows"), "datasets/control/rows")
    assert node.cli("path", "control/ls:v/1").stdout == f"{node.path}/snapshots/{snapshot}\n"
    cat(node.file(snapshot))
    wait_until(blob_path(node.cache, files["weights"]).exists)
    rows = {row["ref"]: row for row in node.json("ls")}
    assert rows["control/ls:v/1"]["local_bytes"] == len(files["weights"])
    assert rows["control/ls:v/1"]["total_bytes"] == size_of(files)
    assert rows["datasets/control/rows:main"]["local_bytes"] == 0
    assert re.search(r"control/ls:v/1 +3 MiB +99%", node.cli("ls").stdout)
    local = {row["path"]: row["local_bytes"] for row in node.json("ls", snapshot)}
    assert local == {"weights": len(files["weights"]), "sub dir/config.json": 0, "empty": 0}


def test_ls_needs_no_mount_and_reads_no_ref_of_a_large_catalog(origin, tmp_path):
    snapshot = origin.put(model(1), "org/first")
    flags = [*origin.flags, "--cache-dir", tmp_path / "cas", "--run-dir", tmp_path / "none"]
    assert "sub dir/config.json" in cli("ls", "org/first:main", *flags).stdout
    keys = [f"refs/models/org/m{n}/main" for n in range(120)] + ["refs/README"]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda key: origin.store.write(key, snapshot.encode()), keys))
    origin.proxy.requests.clear()
    rows = cli_json("ls", *flags)
    assert [row["total_bytes"] for row in rows] == [size_of(model(1))] + [None] * 120
    assert not [path for _, path in origin.proxy.requests if "/refs/models" in path]


def test_metrics_follow_reads_and_cover_the_alerts_and_the_manual(node):
    files = model("metrics")
    snapshot, before = node.put(files, "control/metrics"), node.metrics()
    assert cat(node.file(snapshot)) == files["weights"]
    wait_until(blob_path(node.cache, files["weights"]).exists)
    cat(node.file(snapshot))
    node.client.prefetch(snapshot)
    node.client.evict(snapshot)
    after = node.metrics()
    grew = {key: after[key] - before[key] for key in after}
    assert grew["modelcache_read_bytes_total", "origin"] >= size_of(files)
    assert grew["modelcache_opens_total", "miss"] == grew["modelcache_opens_total", "hit"] == 1
    assert grew["modelcache_read_wait_seconds_count"] > 0 < grew["modelcache_evictions_total"]
    assert 0 < after["modelcache_hit_ratio"] < 1
    assert after["modelcache_sources", "origin", "active"] == 1
    assert after["modelcache_connections_in_use"] <= after["modelcache_connections_limit"]
    names = {key if isinstance(key, str) else key[0] for key in after}
    alerts = (REPO / "charts/modelcache/alerts.yaml").read_text()
    assert set(re.findall(r"modelcache_\w+", alerts)) <= names
    manual = (REPO / "docs/metrics.md").read_text()
    assert [n for n in names if re.sub("_(bucket|count|sum)$", "", n) not in manual] == []


def test_tcp_offers_nothing_else_and_the_socket_is_private(node):
    assert [node.http("GET", path).text for path in ("/healthz", "/readyz")] == ["ok\n"] * 2
    assert node.http("GET", "/v1/status").status_code == 404
    assert node.http("POST", "/v1/evict", json={"ref": "a/b"}).status_code == 404
    assert node.http("POST", "/metrics").status_code == 405
    assert stat.S_IMODE((node.run_dir / "control.sock").stat().st_mode) == 0o600


def test_bad_requests_and_hasty_clients_leave_the_worker_alone(node):
    worker = node.worker_pid
    with socket_address(str(node.run_dir), "control.sock") as address:
        with httpx.Client(transport=httpx.HTTPTransport(uds=address), base_url="http://x") as api:
            for body in (b"", b"{", b"[]", b'{"ref": 1}', b'{"reff": "a"}', b"\xff", b" " * 10**5):
                answer = api.post("/v1/pin", content=body)
                assert (answer.status_code, answer.json()["type"]) == (400, "Invalid")
            assert api.post("/v1/resolve", json={"ref": "control/none"}).status_code == 404
        head = b" HTTP/1.1\r\nHost: x\r\n"
        for request in 20 * [
            b"nonsense\r\n\r\n",
            b"GET /v1/events" + head + b"\r\n",
            b"GET /v1/status" + head + b"\r\n",
            b"GET /metrics" + head + b"\r\n",
            b"POST /v1/pin" + head + b"Content-Length: 50\r\n\r\n{",
        ]:
            with socket.socket(socket.AF_UNIX) as peer:
                peer.connect(address)
                peer.sendall(request)
    assert node.count("worker_pid") == worker


def test_stalled_prefetches_delay_neither_health_nor_a_local_model(node):
    local = node.put(model("local"), "control/local")
    node.client.prefetch(local)
    stalled = [node.put({"file": noise(n, 100)}, f"control/stalled:{n}") for n in range(20)]
    with ThreadPoolExecutor(100) as pool:
        with node.remote.failing("stall"):
            calls = [pool.submit(node.client.prefetch, id) for id in stalled * 5]
            wait_until(lambda: len(set(node.remote.proxy.injected)) >= 16)
            assert node.http("GET", "/readyz").status_code == 200
            assert node.client.pin(local)["complete"] and node.count("healthy")
            assert not any(call.done() for call in calls)
        assert all(call.result(60)["complete"] for call in calls)


def test_an_outage_is_degraded_but_live_and_ready_and_a_lost_mount_is_not_ready(own_node):
    node = own_node
    snapshot = node.put(model(1), "org/model")
    node.put(model(2), "org/cold")
    node.start("--read-timeout", 2).client.prefetch("org/model")
    node.client.resolve("org/cold")
    with node.remote.failing(503):
        message = cli_error("pin", "org/cold", "--run-dir", node.run_dir)
        assert "503" in message and "the pin stays" in message
    with node.remote.failing(503, under="/"):
        assert node.client.prefetch("org/model")["snapshot"] == snapshot
        status = wait_until(lambda: (found := node.client.status())["degraded"] and found)
        assert status["healthy"] and status["stale_refs"] and status["sources"][0]["problem"]
        assert node.metrics()["modelcache_degraded"] == 1
        assert [node.http("GET", path).text for path in ("/healthz", "/readyz")] == ["ok\n"] * 2
        assert "DEGRADED" in node.cli("status").stdout
    wait_until(lambda: not node.count("degraded") and node.is_local("org/cold"))
    assert node.count("retries") > 0

    holder = os.open(node.path, os.O_RDONLY)  # keeps the connection, and so the worker
    subprocess.run(["fusermount3", "-uz", node.path], check=True)
    try:
        assert node.http("GET", "/readyz").status_code == 503
        assert node.http("GET", "/healthz").status_code == 200
        done = node.cli("status", check=False)
        assert done.returncode == 1 and "NOT HEALTHY" in done.stdout
    finally:
        os.close(holder)


def test_a_worker_that_is_killed_while_it_probes_its_mount_is_replaced(node):
    restarts, stop = node.count("worker_restarts"), []

    def poll():
        while not stop:
            node.client.status()

    with ThreadPoolExecutor(3) as pool:
        pollers = [pool.submit(poll) for _ in range(3)]
        try:
            for how in (signal.SIGKILL, signal.SIGTERM):
                node.restart_worker(how)
        finally:
            stop.append(True)
        assert [poller.result(60) for poller in pollers] == [None] * 3
    assert node.metrics()["modelcache_worker_restarts_total"] == restarts + 2


def test_an_address_in_use_and_a_keeper_without_a_worker_are_named(mount):
    mount.publish({"a": b"a"})
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        mount.start_keeper()
        assert mount.spawn("serve", *mount.worker_flags, "--metrics-address", address).wait(60)
    assert f"cannot listen on {address}" in mount.log.read_text()
    with pytest.raises(Unavailable, match="has no worker"):
        Client(mount.run_dir, patience=0).status()


def test_private_snapshots_are_served_but_never_listed(node, listener, tmp_path):
    public, secret, common = model("public"), noise("secret", 2 * MIB), noise("common", 50)
    node.client.prefetch(node.put(public, "control/public"))
    store = open_store(node.count("private_store"))
    one = put(store, tmp_path, public | {"secret": secret, "common": common}, "job/one")
    two = put(store, tmp_path, write_tree(tmp_path / "two", {"common": common}), "job/two")
    path = node.client.expose("job-1", one)
    assert path == node.client.expose("job-1", one) == f"{node.path}/private/job-1"
    node.client.expose("job-2", two)
    assert [cat(f"{path}/secret"), cat(f"{path}/common")] == [secret, common]
    wait_until(lambda: all(blob_path(node.cache, data).exists() for data in (secret, common)))
    with pytest.raises(Conflict):
        node.client.expose("job-1", two)
    with pytest.raises(Invalid):
        node.client.expose("../job", two)
    with pytest.raises(NotFound):
        node.client.resolve(one)
    shown = f"{node.client.refs()} {node.client.status()}"
    assert one not in shown and "job-1" not in shown

    node.client.withdraw("job-1", drop=True)
    kept = [blob_path(node.cache, data).exists() for data in (secret, common, public["weights"])]
    assert kept == [False, True, True]
    wait_until(lambda: not os.path.exists(path))
    for _ in range(2):
        node.client.withdraw("job-2", drop=True)
    assert not blob_path(node.cache, common).exists()
    listener.catch_up()
    assert listener.of(one) == listener.of(two) == []
