from modelcache.cache.backlog import Backlog
from modelcache.cache.blob import Blob
from modelcache.snapshot.digests import BlobSpec
from support import MIB


def being_read(connections=48):
    blob, backlog = Blob(BlobSpec("a" * 64, 4000 * MIB, "b" * 64)), Backlog(connections)
    blob.table = object()
    blob.note_read(100)
    blob.hot = True
    backlog.want(blob)
    return blob, backlog


def test_runs_are_short_near_the_reader_and_grow_beyond_it():
    _, backlog = being_read()
    runs = list(iter(backlog.start_run, None))
    lengths = [run.end - run.start for run in runs]
    assert (runs[0].start, lengths[0]) == (100, 2)
    assert lengths == sorted(lengths)
    assert lengths[-1] > 4


def test_speculation_follows_a_reader_that_keeps_going_but_not_one_that_jumps():
    blob, backlog = being_read()
    for index in range(2000, 2048):
        blob.note_read(index)
    assert backlog.start_run().start == 100
    for index in range(2048, 2100):
        blob.note_read(index)
    assert backlog.start_run().start == 2099


def test_a_reader_that_jumps_finds_a_connection_for_each_chunk_of_its_window():
    blob, backlog = being_read()
    backlog.demand(blob, 3000)
    first, *_ = iter(backlog.start_run, None)
    backlog.end_run(first)
    for index in range(2000, 2016):
        backlog.demand(blob, index)
    runs = [backlog.start_run() for _ in range(16)]
    assert [(run.start, run.end) for run in runs] == [(n, n + 1) for n in range(2000, 2016)]
    assert len(backlog.runs) == 48
