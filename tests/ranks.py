"""Runs a function on two gloo ranks on loopback. All tests share the two processes and their group.

The group is never destroyed, since torch can deadlock when a DDP model outlives its group.
"""

import atexit
import functools
import os
import shutil
import sys
import tempfile
from concurrent.futures import FIRST_EXCEPTION, wait
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from workers import Worker

WORLD_SIZE = 2
PATIENCE = 300
"""Seconds after which the ranks are taken to be waiting for each other."""


def _join(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store, world_size=WORLD_SIZE, rank=rank)


@functools.cache
def _ranks():
    workers, directory = [Worker() for _ in range(WORLD_SIZE)], tempfile.mkdtemp()
    atexit.register(shutil.rmtree, directory)
    store = Path(directory, "store").as_uri()
    _gather(workers, [worker.start(_join, rank, store) for rank, worker in enumerate(workers)])
    return workers


def _gather(workers, calls):
    done, _ = wait(calls, PATIENCE, FIRST_EXCEPTION)
    errors = [call.exception() for call in done if call.exception()]
    if errors or len(done) < WORLD_SIZE:
        for worker in workers:  # One may be left inside a collective, so the next test gets new ones.
            worker.kill()
        _ranks.cache_clear()
        if any("'Stream' object has no attribute 'record_event'" in str(error) for error in errors):
            pytest.skip("this torch cannot run FSDP2 on the CPU")
        raise errors[0] if errors else TimeoutError(f"the ranks did not finish in {PATIENCE} s")
    return [call.result() for call in calls]


def on_two_ranks(function, *args):
    """Call `function(*args)` on each rank, and return the two results or raise the first exception.

    `torch.distributed.get_rank()` tells the function where it is.
    """
    workers = _ranks()
    return _gather(workers, [worker.start(function, *args) for worker in workers])
