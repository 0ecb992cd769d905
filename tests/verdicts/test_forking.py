"""A child that is forked while another thread is inside the checker does not hang."""

import multiprocessing
import sys
import threading
from typing import Annotated

import pytest
from probes import rejection
from torch import Tensor, zeros

from neuraltypes import spec, typecheck
from neuraltypes.torch_internals.call_events import on_calls

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="forks"),
    pytest.mark.filterwarnings("ignore:.*is multi-threaded:DeprecationWarning"),
]


def exit_code_of_fork(target):
    child = multiprocessing.get_context("fork").Process(target=target)
    child.start()
    child.join(30)
    child.kill()
    return child.exitcode


def test_a_child_builds_the_plan_that_a_thread_of_its_parent_was_building():
    inside, forked = threading.Event(), threading.Event()

    def vector():
        if threading.current_thread().name == "builder":
            inside.set()
            forked.wait()
        return Annotated[Tensor, spec("n")]

    @typecheck
    def function(x: "vector()"): ...

    builder = threading.Thread(target=function, args=(zeros(2),), name="builder")
    builder.start()
    try:
        assert inside.wait(30)
        assert exit_code_of_fork(lambda: rejection(function, zeros(2, 2))) == 0
    finally:
        forked.set()
        builder.join()


def switch():
    with typecheck.disable_semantic_checks():
        pass


def subscribe():
    on_calls(switch.__code__, print).remove()


@pytest.mark.parametrize(("action", "under_the_lock"), [(switch, "_hold"), (subscribe, "_set")])
def test_a_child_takes_a_lock_that_a_thread_of_its_parent_was_holding(action, under_the_lock):
    inside = threading.Event()

    def pause(frame, event, _):
        if event == "call" and frame.f_code.co_name == under_the_lock and not inside.is_set():
            inside.set()
            threading.Event().wait(0.2)

    thread = threading.Thread(target=lambda: (sys.setprofile(pause), action()))
    thread.start()
    assert inside.wait(30)
    assert exit_code_of_fork(action) == 0
    thread.join()
