"""Real fetcher processes, with no planner or mount."""

import os
import signal
import time
from contextlib import closing
from types import SimpleNamespace

import certifi
import pytest
from faults.rig import table_of
from store.helpers import serving

from modelcache.locations import Address
from modelcache.tiers import DEFAULT_CAP, WRITE_QUEUE_CHUNKS, Budget
from modelcache.transfer import messages, pool
from support import MIB, noise, wait_until
from support.web import Web

BUDGET = Budget.for_cap(DEFAULT_CAP)._replace(fetchers=2, connections=8)
DATA = noise(1, 12 * MIB)


@pytest.fixture
def fetchers():
    with open(os.devnull) as device, closing(pool.Fetchers(BUDGET, device.fileno())) as fetchers:
        yield fetchers


@pytest.fixture
def order(tmp_path):
    """Makes orders whose writes wait, as on a stalled disk, until the pipe `disk` is opened."""
    os.mkfifo(tmp_path / "disk")
    to = (messages.Destination(str(tmp_path / "disk")),)
    with serving(Web()) as web:
        address = Address(web.put(DATA), {}, "", certifi.where())
        yield lambda job: messages.Fetch(job, address, len(DATA), 0, 12, table_of(DATA), to)


def listen_until(fetchers, condition):
    reports = []

    def listen():
        reports.extend(fetchers.reports(fetchers.wait(0.05)))
        return condition(reports)

    wait_until(listen)
    return reports


def test_the_standby_is_not_let_go_just_as_a_load_begins(monkeypatch, fetchers):
    now = time.monotonic()
    monkeypatch.setattr(pool, "time", SimpleNamespace(monotonic=lambda: now))
    (standby,) = wait_until(lambda: fetchers.pids)
    now += 15
    assert list(fetchers.tidy()) == []
    fetchers.have_at_least(2)
    wait_until(lambda: len(fetchers.pids) == 2)
    assert list(fetchers.tidy()) == []
    assert standby in fetchers.pids


def test_a_stalled_disk_takes_no_more_buffers_than_the_budget_has(fetchers, order, tmp_path):
    for job in range(BUDGET.connections):
        fetchers.start(order(job), None)
    listen_until(fetchers, lambda _: fetchers.buffer_bytes)
    # libcurl's timers fire once a second, and each time it reads what it can.
    until = time.monotonic() + 3.5
    listen_until(fetchers, lambda _: time.monotonic() > until)
    allowed = BUDGET.connections + BUDGET.fetchers * (WRITE_QUEUE_CHUNKS + 2)
    assert fetchers.buffer_bytes <= allowed * MIB

    def ends(reports):
        return [report.failure for report in reports if isinstance(report, messages.Ended)]

    with open(tmp_path / "disk", "r+b", buffering=0):
        reports = listen_until(fetchers, lambda reports: len(ends(reports)) == BUDGET.connections)
    assert ends(reports) == [None] * BUDGET.connections
    assert sum(isinstance(report, messages.Landed) for report in reports) == 12 * BUDGET.connections
    idle = BUDGET.fetchers * WRITE_QUEUE_CHUNKS * MIB
    listen_until(fetchers, lambda _: fetchers.buffer_bytes <= idle)


def test_the_standby_takes_only_its_share_while_another_fetcher_starts(fetchers, order):
    (standby,) = wait_until(lambda: fetchers.pids)
    wait_until(lambda: list(fetchers.reports(ready := fetchers.wait(0.05))) or ready)
    for job in range(BUDGET.connections):
        fetchers.start(order(job), None)
    os.kill(standby, signal.SIGKILL)
    assert len(listen_until(fetchers, bool)) == BUDGET.connections // BUDGET.fetchers
