"""State that a forked child makes anew."""

import copy
import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import run_python

from slabwise.runtime.process_local import ProcessLocal


def test_threads_that_race_get_the_same_value():
    together = threading.Barrier(4, timeout=30)
    holder = ProcessLocal(lambda: [together.wait()])
    with ThreadPoolExecutor(4) as pool:
        values = list(pool.map(lambda _: holder.get(), range(4)))
    assert all(value is holder.get() for value in values)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_starts_afresh(duplicate):
    holder = ProcessLocal(threading.Lock)
    with holder.get():
        assert not duplicate(holder).get().locked()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_each_generation_of_children_has_its_own_value_and_does_not_close_its_parent_s():
    printed = run_python("""
        import os
        from slabwise.runtime.process_local import ProcessLocal, after_fork

        class Connection:
            def __init__(self):
                self.process = os.getpid()

            def __del__(self):
                events.append("closed")

        holder, events = ProcessLocal(Connection), []
        after_fork(lambda: events.append("forked"))
        for generation in range(3):
            holder.get()
            child = os.fork() if generation < 2 else None
            if child != 0:
                break
        if child:
            os.waitpid(child, 0)
        print(holder.get().process == os.getpid(), *events, flush=True)
        os._exit(0)
    """)
    assert printed.stdout.splitlines() == ["True forked forked", "True forked", "True"]
