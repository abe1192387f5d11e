import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from modelcache.sources.handover import Handover, Helpers
from modelcache.tiers import HANDED_OVER_CHUNKS


def run(requests, jobs, work):
    """Play the network: hand over each request's jobs in turn, and wait until all are done."""
    helpers = Helpers()
    handovers = [Handover(helpers) for _ in range(requests)]
    with ThreadPoolExecutor(requests) as owners:
        attending = [owners.submit(handover.attend) for handover in handovers]
        for job in range(jobs):
            for request, handover in enumerate(handovers):
                handover.add(partial(work, request, job), more_follows=job < jobs - 1)
        for handover in handovers:
            handover.inbox.put(False)
        for owner in attending:
            owner.result(timeout=30)
    helpers.pool.close()
    assert helpers.room.qsize() == HANDED_OVER_CHUNKS
    assert not helpers.untaken
    return [handover.raised for handover in handovers]


def test_each_requests_work_is_done_once_and_in_order():
    done = [[] for _ in range(20)]
    assert run(20, 200, lambda request, job: done[request].append(job)) == [None] * 20
    assert done == [list(range(200))] * 20


def test_a_failure_ends_only_its_own_requests_work():
    done, fault = [[], []], OSError("no space")

    def work(request, job):
        if (request, job) == (0, 3):
            raise fault
        done[request].append(job)

    assert run(2, 50, work) == [fault, None]
    assert done == [[0, 1, 2], list(range(50))]


def test_a_slow_disk_gets_more_writes_at_once_than_there_are_helpers():
    all_writing = threading.Barrier(HANDED_OVER_CHUNKS, timeout=20)
    raised = run(HANDED_OVER_CHUNKS, 5, lambda _, job: job or all_writing.wait())
    assert raised == [None] * HANDED_OVER_CHUNKS
