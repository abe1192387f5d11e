"""What a call costs through each interface: the command line, the APIs, the volume manager."""

import sys
import time
import uuid
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import httpx

import modelcache
from benchmarks.contestants import cpu_seconds, ours, service
from benchmarks.datasets import GIB, PLAIN
from benchmarks.harness import Sample, check_copy, fair_start, time_command
from benchmarks.results import MILLISECONDS, SECONDS, Target, line
from modelcache.daemon.client import Client
from modelcache.tiers import DEFAULT_CAP
from support import MODELCACHE, free_port, is_listening
from support.cgroups import memory_cgroup

_CALLS = 20


def calls(bench):
    dataset = bench.data.small_files()
    ref = dataset.ref
    with bench.origin() as origin, ours(bench, origin) as mount:
        run_dir, client = mount.run_dir, Client(mount.run_dir)
        client.prefetch(ref)

        def command(*arguments):
            return lambda: time_command([*MODELCACHE, *arguments, "--run-dir", run_dir])

        def repeated(call):
            def sample():
                cpu, start = mount.cpu_seconds() + time.process_time(), time.monotonic()
                for _ in range(_CALLS):
                    call()
                seconds = time.monotonic() - start
                cpu = mount.cpu_seconds() + time.process_time() - cpu
                return Sample(seconds / _CALLS, cpu / _CALLS)

            return sample

        def pin_and_release():
            with modelcache.pinned(ref, run_dir=run_dir):
                pass

        cases = {
            "`python -c pass`, for scale": lambda: time_command([sys.executable, "-c", "pass"]),
            "`modelcache --help`": lambda: time_command([*MODELCACHE, "--help"]),
            "`modelcache status`": command("status"),
            "`modelcache path`": command("path", ref),
            "`modelcache ls` of 2,000 files": command("ls", ref),
            "`modelcache prefetch` of 2,000 local files": command("prefetch", ref),
            "control API: `status`": repeated(client.status),
            "control API: `resolve`": repeated(partial(client.resolve, ref)),
            "Python: `path`": repeated(partial(modelcache.path, ref, run_dir=run_dir)),
            "Python: `prefetch`, all local": repeated(
                partial(modelcache.prefetch, ref, run_dir=run_dir)
            ),
            "Python: `pinned`, entered and left": repeated(pin_and_release),
        }
        for title, case in cases.items():
            yield line(title, MILLISECONDS, bench.take_turns({"ours": case}))


@contextmanager
def _volume_manager(bench, mount):
    port = free_port()
    command = [*MODELCACHE, "volume-manager", "--listen", f"127.0.0.1:{port}"]
    command += ["--run-dir", mount.run_dir, "--allow-network", "127.0.0.1/32"]
    with (
        bench.scratch() as scratch,
        memory_cgroup(DEFAULT_CAP) as group,
        service(group, command, partial(is_listening, port), scratch / "log"),
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300, trust_env=False) as http,
    ):
        yield http, lambda: cpu_seconds(group) + mount.cpu_seconds()


def repeated_job(bench):
    dataset = bench.data.blob(GIB)
    (name,) = dataset.digests
    bench.data.share_with_peers(dataset)  # for the ETag, by which a URL is known to be the same

    def prepare(http, cpu_seconds, url):
        job = {"job_uuid": str(uuid.uuid4())}
        file = {"volume_type": "single_file", "url": url, "relative_path": name}
        volume = {"volume_type": "multi_volume", "volumes": [file | {"usage_type": "reusable"}]}
        with fair_start(dataset.size):
            cpu, start = cpu_seconds(), time.monotonic()
            reply = http.post("/prepare_volume", json=job | {"volume": volume, "job_metadata": {}})
            sample = Sample(time.monotonic() - start, cpu_seconds() - cpu, dataset.size)
        assert reply.is_success, reply.text
        ((_, flag),) = reply.json()["mounts"]
        check_copy(dataset, Path(flag.partition(":")[0]))
        http.post("/job_finished", json=job).raise_for_status()
        return sample

    with bench.origin(dataset, for_peers=False) as origin:
        url = f"{origin.endpoint}/{PLAIN}/{dataset.name}/{name}"
        with ours(bench, origin) as mount, _volume_manager(bench, mount) as manager:
            first, *later = (prepare(*manager, url) for _ in range(1 + bench.runs))
    samples = {"ours": later, "the first job": [first]}
    title = "volume manager: a repeated job with a URL of 1 GiB"
    yield line(title, SECONDS, samples, Target("the first job", at_most=0.05))
