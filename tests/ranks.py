"""Runs a function on two gloo ranks on loopback. All tests share the two processes."""

import functools
import os
import sys
import tempfile
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from workers import Worker

WORLD_SIZE = 2


@functools.cache
def _workers():
    return [Worker() for _ in range(WORLD_SIZE)]


def _in_group(rank, store, function, args):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store, timedelta(seconds=120), WORLD_SIZE, rank)
    try:
        return function(*args)
    finally:
        dist.destroy_process_group()


def on_two_ranks(function, *args):
    """Call `function(*args)` on each rank, in a new process group, and return the two results.

    `torch.distributed.get_rank()` tells the function where it is. A rank's exception is raised here.
    """
    with tempfile.TemporaryDirectory() as directory:
        store = Path(directory, "store").as_uri()
        waits = [
            worker.start(_in_group, rank, store, function, args) for rank, worker in enumerate(_workers())
        ]
        results, errors = [], []
        for wait in waits:
            try:
                results.append(wait())
            except Exception as error:  # noqa: BLE001
                errors.append(error)
    if errors:
        # When one rank fails, the other loses its peer, which gloo reports as a RuntimeError.
        raise min(errors, key=lambda error: "gloo" in str(error))
    return results
