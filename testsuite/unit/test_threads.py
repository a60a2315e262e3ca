"""Work that a daemon does away from its loop."""

import gc
import threading
import weakref

import atf
from batchyard.client.transport.loop import EventLoop
from batchyard.daemon.common.threads import ThreadPool


def outcomes(max_threads, works):
    loop, ended = EventLoop(), []
    threads = ThreadPool(loop, max_threads)
    for work in works:
        threads.run(work, lambda outcome: ended.append((outcome, threading.current_thread())))
    loop.run(until=lambda: len(ended) == len(works))
    assert {thread for _, thread in ended} == {threading.current_thread()}
    return [ended.pop(0)[0] for _ in works]


def test_work_takes_turns_and_a_failure_frees_its_place():
    first, failed, last = outcomes(1, [lambda: "first", lambda: 1 / 0, lambda: "last"])
    assert (first.result(), type(failed.exception()), last.result()) == ("first", ZeroDivisionError, "last")


def test_as_many_as_are_allowed_run_together():
    meeting = threading.Barrier(3, timeout=60)
    assert sorted(each.result() for each in outcomes(3, [meeting.wait] * 6)) == [0, 0, 1, 1, 2, 2]


def test_a_thread_that_cannot_be_started_fails_only_its_work(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert [type(each.exception()) for each in outcomes(1, [list, list])] == [RuntimeError] * 2


def test_a_result_is_freed_without_the_collector_which_the_controller_seldom_runs():
    gc.disable()
    try:
        result = weakref.ref(outcomes(1, [set])[0].result())
        atf.repeat_until(lambda: result() is None, timeout=10, fatal=True)
    finally:
        gc.enable()
