"""The one parallel map."""

import threading

import pytest

from shardstream.runtime.threads import parallel_map


def test_results_keep_their_order_and_the_calls_run_side_by_side():
    meeting, before = threading.Barrier(3, timeout=30), threading.active_count()
    assert parallel_map(lambda n: (meeting.wait(), n * n)[1], iter(range(9)), 3) == [n * n for n in range(9)]
    assert threading.active_count() <= before


def test_the_earliest_items_error_is_raised_and_no_more_start():
    later_failed, started = threading.Event(), []

    def work(number):
        started.append(number)
        if number == 0:
            assert later_failed.wait(30)
        later_failed.set()
        raise ValueError(number)

    with pytest.raises(ValueError, match=r"^0$"):
        parallel_map(work, range(1000), 2)
    assert sorted(started) == [0, 1]


def test_an_interrupt_cancels_what_is_under_way():
    cancelled = []

    def work(number):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        parallel_map(work, range(4), 2, cancel=lambda: cancelled.append(True))
    assert cancelled == [True]
