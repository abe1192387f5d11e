"""Pins, repeats, disconnects, restarts and expiry."""

import os
import time

import pytest
from volume_manager.helpers import (
    Service,
    digests,
    inline,
    new_job,
    repo,
    single_file,
    tree_at,
)

from support import MIB, cli, noise, wait_until

_LOOPBACK = ("--allow-network", "127.0.0.1")


def test_both_calls_are_idempotent(service, web):
    job, volume = new_job(), single_file(web.put(b"same", "/f"))
    assert service.prepare(volume, job=job) == service.prepare(volume, job=job)
    assert len(web.answers["/f"]) == 1
    assert service.ask(job, inline({"other": b""})).status_code == 409
    for finished in (job, job, new_job()):
        service.finish(finished)
    assert service.tree(inline({"other": b""}), job=job) == digests({"other": b""})


def stall(service, web, job, data):
    """Leave a job halfway through a download. Returns its volume and the connection."""
    volume, before = single_file(web.put(data, "/slow")), service.partial_bytes()
    web.faults["/slow"].append("stall")
    connection = service.ask_and_hold(job, volume)
    wait_until(lambda: service.partial_bytes() - before > len(data) // 4, "half a download")
    return volume, connection


def test_a_disconnect_stops_the_download_and_a_retry_resumes_it(service, web):
    job, data = new_job(), noise(40, 4 * MIB)
    volume, connection = stall(service, web, job, data)
    assert service.http.get("/health").json() == {"status": "healthy"}
    assert service.tree(inline({"a": b"not held up"})) == digests({"a": b"not held up"})
    connection.close()
    assert web.hung_up.wait(30)
    assert not service.pins_of(job)
    service.finish(job)
    assert service.tree(volume) == digests({"file": data})
    status, start = web.answers["/slow"][-1]
    assert status == 206 and start > MIB


def test_finishing_a_job_cancels_its_preparation(service, web):
    _, connection = stall(service, web, job := new_job(), noise(41, 4 * MIB))
    with connection:
        service.finish(job)
        assert connection.recv(12) == b"HTTP/1.1 409"
    assert web.hung_up.wait(30)


@pytest.mark.parametrize("fault", [None, "ignore-if-range"])
def test_a_resume_never_joins_two_versions(service, web, fault):
    volume, connection = stall(service, web, new_job(), noise(42, 4 * MIB))
    connection.close()
    assert web.hung_up.wait(30)
    web.put(changed := noise(43, 4 * MIB), "/slow")
    web.faults["/slow"].append(fault)
    assert service.tree(volume) == digests({"file": changed})


@pytest.mark.parametrize(("etag", "last"), [('"e"', (206, 3 * MIB)), (None, (200, 0))])
def test_a_broken_download_is_tried_again(service, web, etag, last):
    url = web.put(data := noise(44, 4 * MIB), "/cut", ETag=etag)
    web.faults["/cut"] += ["cut", 503, "cut"]
    assert service.tree(single_file(url)) == digests({"file": data})
    assert web.answers["/cut"][-1] == last


def test_a_job_outlives_restarts_and_pressure_until_it_finishes_or_expires(mount, hub, web):
    weights, private, spare = noise(45, 3 * MIB), noise(46, 2 * MIB), noise(47, 2 * MIB)
    hub.push("small/cache", {"w.bin": weights})
    hub.push("too/large", {"large.bin": noise(48, 13 * MIB)})
    service = Service(mount, hub)
    for name in ("small/cache", "too/large"):
        cli("publish", f"hf://{name}", *mount.origin_flags, env=service.environment)
    filler = mount.publish({str(n): noise(n, 2 * MIB) for n in range(8)})
    mount.start("--cache-size", "12Mi")
    service.start(*_LOOPBACK)
    job, volumes = new_job(), [repo("small/cache"), single_file(web.put(private))]
    path = service.prepare(*volumes, job=job)
    service.prepare(single_file(web.put(spare)), job="over")
    service.finish("over")
    assert service.holds(spare)
    refused = service.ask("large", repo("too/large"))
    assert refused.status_code == 507 and "--cache-size" in refused.json()["error"]
    slow, connection = stall(service, web, "killed", interrupted := noise(49, 4 * MIB))

    service.kill()
    connection.close()
    mount.restart_worker()
    service.start(*_LOOPBACK, "--keep-size", "0")
    wait_until(lambda: not service.holds(spare), "the kept content to be trimmed")
    wait_until(lambda: service.caches(weights), "the prefetch")
    tree_at(filler)
    assert service.caches(weights)
    assert tree_at(path) == digests({"w.bin": weights, "file": private})
    assert service.prepare(*volumes, job=job) == path
    assert service.tree(slow, job="killed") == digests({"file": interrupted})
    assert web.answers["/slow"][-1][0] == 206
    for finished in (job, "killed", "large"):
        service.finish(finished)
    assert service.worker.status()["pins"] == []
    assert [p for p in service.store.glob("*/**/*") if p.is_file()] == []

    service.process.terminate()
    assert service.process.wait(30) == 0
    service.environment["MODELCACHE_VOLUME_MANAGER_MAX_UNPACKED_SIZE"] = "2Pi"
    service.start(*_LOOPBACK, "--job-expiry", "1")
    assert "disk lacks" in service.refusal(507, single_file(web.put(b"", Content_Length=1 << 50)))
    _, connection = stall(service, web, "slow", noise(50, 4 * MIB))
    forgotten = service.prepare(inline({"a": spare}))
    wait_until(lambda: not os.path.exists(forgotten) and not service.holds(spare), "the expiry")
    assert service.partial_bytes(), "a job that is being prepared never expires"
    connection.close()


def test_a_token_the_default_guard_and_a_mount_that_comes_and_goes(s3_mount, hub, web, tmp_path):
    files = {"w.safetensors": noise(51, 2 * MIB)}
    hub.push("in/bucket", files)
    service = Service(s3_mount, hub)
    cli("publish", "hf://in/bucket", *s3_mount.origin_flags, env=service.environment)
    s3_mount.start()
    (tmp_path / "token").write_text("sesame\n")
    service.start("--token-file", tmp_path / "token")
    for headers in ({}, {"Authorization": "Bearer other"}):
        for call in ("/prepare_volume", "/job_finished"):
            response = service.http.post(call, json={"job_uuid": "a"}, headers=headers)
            assert (response.status_code, list(response.json())) == (401, ["error"])
    service.http.headers["Authorization"] = "Bearer sesame"
    assert "--allow-network" in service.refusal(403, single_file(web.put(b"local")))
    assert web.hosts == []
    assert service.tree(repo("in/bucket"), job="a") == digests(files)
    assert not service.holds(files["w.safetensors"])
    [pin] = service.pins_of("a")
    assert pin["expires"] > time.time() + 6 * 86400

    s3_mount.process.terminate()
    s3_mount.process.wait(30)
    assert service.http.get("/health").status_code == 503
    assert service.ask("b", inline({})).status_code == 503
    service.finish("a")
    service.kill()
    s3_mount.start()
    service.start()
    wait_until(lambda: not service.pins_of("a"), "the late release")
