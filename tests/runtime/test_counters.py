import sys
from concurrent.futures import ThreadPoolExecutor

from gemsattn.runtime.counters import Counter, Counters


def test_a_watcher_hears_of_kept_and_new_counters_but_not_of_a_reset():
    counters, heard = Counters(), []
    kept = counters.of("kept")
    kept.count += 1
    counters.watch(heard.append)
    kept.count += 1
    counters.of("new").count += 1
    assert counters.counts() == {"kept": 2, "new": 1}
    counters.reset()
    assert (counters.counts(), heard) == ({}, ["kept", "new"])


def test_an_unwatched_counter_runs_no_python_code():
    Counter("watched").watch(print)
    counter, events, earlier = Counter("plain"), [], sys.getprofile()
    sys.setprofile(lambda frame, event, argument: events.append(event))
    counter.count += 1
    sys.setprofile(earlier)
    assert counter.count == 1
    assert "call" not in events


def test_threads_lose_no_count_of_a_watched_counter():
    counter, heard, interval = Counter("shared"), [], sys.getswitchinterval()
    counter.watch(heard.append)

    def count(times):
        for _ in range(times):
            counter.count += 1

    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(count, [20_000] * 4))
    finally:
        sys.setswitchinterval(interval)
    assert counter.count == len(heard) == 80_000
