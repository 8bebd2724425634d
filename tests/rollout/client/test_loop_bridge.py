import asyncio
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from rollout import event_loop
from rollout.client.loop_bridge import AWAKE_AT_ONCE, LoopBridge


def test_each_of_many_threads_gets_its_results_and_its_calls_keep_their_order():
    bridge = LoopBridge(event_loop.get_loop())

    def work(thread):
        called = []
        for number in range(30):
            bridge.call_soon(partial(called.append, number))
            if number % 3 == 2:
                assert bridge.wait_for(partial(asyncio.sleep, 0, (thread, number))) == (thread, number)
                assert called == list(range(number + 1))
        return thread

    with ThreadPoolExecutor(100) as threads:
        assert list(threads.map(work, range(100), timeout=120)) == list(range(100))


def test_errors_reach_their_thread_and_use_up_no_turn():
    bridge = LoopBridge(event_loop.get_loop())

    async def fail():
        raise KeyError("missing")

    for _ in range(AWAKE_AT_ONCE + 1):
        with pytest.raises(KeyError, match="missing"):
            bridge.wait_for(fail)
