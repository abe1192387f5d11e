"""The node's state as one value, which `status`, `doctor` and the metrics all read."""

import math
import os
import time
from typing import Any

from modelcache import host
from modelcache.cas.ledger import Usage
from modelcache.fill.statistics import WAIT_BUCKETS
from modelcache.sources.source import Source
lazy from modelcache.daemon.worker import Worker


def describe_source(source: Source) -> dict[str, Any]:
    return {
        "id": source.id,
        "kind": source.kind,
        "location": source.store.location,
        "state": source.state,
        "problem": source.problem,
    }


def measure(worker: Worker) -> dict[str, Any]:
    """All but health and pins. This waits on the local disk, and never on a source."""
    node, counts = worker.node, worker.node.statistics
    sources = [describe_source(source) for source in node.registry.all()]
    origin = next((s for s in sources if s["kind"] == "origin" and s["state"] != "draining"), None)
    problems = [
        f"{s['kind']} {s['id']}: {s['problem']}"
        for s in sources
        if s["problem"] and s["state"] != "draining"
    ]
    if not origin:
        problems.append("there is no origin")
    if node.cas.fault:
        problems.append(f"the cache takes no writes: {node.cas.fault}")
    if fault := worker.keeping.pins.fault:
        problems.append(f"pins cannot be changed: {fault}")
    if not worker.keeper.keeper_pid:
        problems.append("the keeper is not running, so the mount would end with this worker")
    # A member that is passed over is no problem of this node's, since nodes come and go.
    if (peers := node.fleet and node.fleet.describe()) and peers["problem"]:
        problems.append(peers["problem"])
    fetchers = node.driver.fetchers
    opens = counts.open_hits + counts.open_misses
    return {
        "degraded": bool(problems),
        "problems": problems,
        "mountpoint": worker.keeper.session.mountpoint,
        "origin": origin and origin["location"],
        "endpoint_url": node.settings.endpoint_url,
        "private_store": node.registry.private.store.location,
        "worker_pid": os.getpid(),
        "keeper_pid": worker.keeper.keeper_pid,
        "worker_restarts": max(worker.keeper.workers - 1, 0),
        "uptime_seconds": round(time.time() - worker.started_at, 1),
        "passthrough_asked": node.settings.passthrough,
        "passthrough": not worker.files.no_passthrough,
        "no_passthrough_reason": worker.files.no_passthrough,
        "stale_refs": node.catalog.names.serving_stale,
        "memory": {
            "used_bytes": sum(map(host.anonymous_memory, (os.getpid(), *fetchers.pids))),
            "cap_bytes": node.budget.cap_bytes,
        },
        "budget": {
            "connections": node.budget.connections,
            "connections_in_use": math.ceil(node.driver.connections_in_use),
            "fetchers": fetchers.limit,
            "fetchers_in_use": len(fetchers.pids),
            "buffer_bytes": fetchers.buffer_bytes,
        },
        "cache": {
            "path": node.cas.root,
            "used_bytes": node.cas.ledger.used_bytes(),
            "limit_bytes": node.cas.limit,
            "problem": node.cas.fault,
            "notice": node.cache_notice,
        },
        "network_bytes": counts.fetched["origin"],
        "volume_bytes": counts.fetched["volume"],
        "peer_bytes": counts.fetched["peer"],
        "peer_served_bytes": counts.served_bytes,
        "peers": peers,
        "cache_bytes": counts.cache_bytes,
        "written_through_bytes": counts.written_through_bytes,
        "hit_ratio": counts.open_hits / opens if opens else None,
        "opens": {"hit": counts.open_hits, "miss": counts.open_misses},
        "read_waits": {
            "seconds": counts.wait_seconds,
            "bounds": WAIT_BUCKETS,
            "counts": list(counts.waits),
        },
        "read_errors": counts.read_errors,
        "retries": counts.retries,
        "corrupt_chunks": counts.corrupt_chunks,
        "evictions": counts.evictions,
        "misses": node.catalog.misses.total,
        "loads": dict(worker.loads.counts),
        "sources": sources,
    }


def measure_with_pins(worker: Worker) -> dict[str, Any]:
    return measure(worker) | {"pins": _describe_pins(worker)}


def _describe_pins(worker: Worker) -> list[dict[str, Any]]:
    node = worker.node
    pins, unknown = worker.keeping.pins.all(), Usage(0, 0, False)
    usages = {id: node.cas.ledger.usage(id) or unknown for id in {pin.snapshot for pin in pins}}
    return [
        {
            "ref": pin.target,
            "snapshot": pin.snapshot,
            "owner": pin.owner,
            "expires": pin.expires,
            "local_bytes": usages[pin.snapshot].local_bytes,
            "total_bytes": usages[pin.snapshot].total_bytes,
        }
        for pin in pins
    ]
