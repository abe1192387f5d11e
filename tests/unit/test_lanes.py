import threading
from concurrent.futures import ThreadPoolExecutor

from modelcache.sources.lanes import Lanes


def never():
    return False


def test_a_reader_goes_first_and_the_rest_in_order_of_arrival():
    lanes, entered = Lanes(1), []
    assert lanes.enter(False, never)

    def use(name, queued):
        assert lanes.enter(name == "reader", queued.set)
        entered.append(name)
        lanes.leave()

    with ThreadPoolExecutor(3) as pool:
        for name in ("first", "second", "reader"):
            pool.submit(use, name, queued := threading.Event())
            assert queued.wait(10)
        lanes.leave()
        use("the one that left", threading.Event())
    assert entered == ["reader", "first", "second", "the one that left"]


def test_one_that_gives_up_takes_no_lane_with_it():
    lanes = Lanes(1)
    assert lanes.enter(True, never)
    assert not lanes.enter(True, lambda: True)
    lanes.leave()
    assert lanes.enter(True, lambda: True)
