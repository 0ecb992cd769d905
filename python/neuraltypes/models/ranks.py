"""Saving in a distributed run: rank 0 writes, and the others wait for it.

Rank 0 may be the only caller, so it waits for nobody: it posts its progress in the job's key-value store.
"""

import hashlib
import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist
from torch import nn

from neuraltypes.models.errors import ArchiveError
from neuraltypes.models.layout import StrPath

_POLL_SECONDS = 0.01
_GRACE_SECONDS = 10.0
"""How long a rank that finds a finished save of other weights gives rank 0 to start a newer one."""


def save_once(model: nn.Module, path: StrPath, write: Callable[[dict[str, Any]], None]) -> None:
    """Call `write` with the whole state dict in one process, and return in each when it has."""
    if not (dist.is_available() and dist.is_initialized()):
        return write(model.state_dict())
    store = dist.distributed_c10d._get_default_store()
    key = f"neuraltypes/save/{os.path.normpath(path)}"
    if dist.get_rank() == 0:
        with _posting(store, key, _fingerprint(model)):
            write(_gathered(model.state_dict()))
    else:
        _gathered(model.state_dict())
        _wait(store, key, _fingerprint(model), path)


def _gathered(state: dict[str, Any]) -> dict[str, Any]:
    """Every rank takes part in gathering a sharded tensor, and only rank 0 keeps the result."""
    for name, value in state.items():
        if _is_sharded(value):
            whole = value.full_tensor()
            state[name] = whole.cpu() if dist.get_rank() == 0 else None
    return state


def _is_sharded(value: object) -> bool:
    return hasattr(value, "full_tensor")  # importing DTensor to ask would take a second


def _fingerprint(model: nn.Module) -> str:
    """A sample of the parameters, to tell this save from an earlier one that rank 0 made alone."""
    flat = (p.detach().flatten() for p in model.parameters() if not _is_sharded(p))
    samples = [values[:: len(values) // 16 + 1].tolist() for values in flat]
    return hashlib.sha256(repr(samples).encode()).hexdigest()


@contextmanager
def _posting(store: Any, key: str, fingerprint: str) -> Iterator[None]:
    post = {"count": store.add(f"{key}/0", 1), "fingerprint": fingerprint, "done": False, "error": None}
    store.set(key, json.dumps(post))
    try:
        yield
    except BaseException as error:
        post["error"] = f"{type(error).__name__}: {error}"
        raise
    finally:
        store.set(key, json.dumps(post | {"done": True}))


def _wait(store: Any, key: str, fingerprint: str, path: StrPath) -> None:
    try:
        post = _final_post(store, key, fingerprint)
    except dist.DistNetworkError:
        # The store goes with rank 0, which has saved and left.
        if not os.path.exists(path):
            raise
        return
    if post is None:
        raise TimeoutError(f"rank 0 has not saved {path}. Only rank 0 writes, so give it the same path")
    if post["error"] is not None:
        raise ArchiveError(f"rank 0 could not save {path}: {post['error']}")


def _final_post(store: Any, key: str, fingerprint: str) -> dict[str, Any] | None:
    count = store.add(f"{key}/{dist.get_rank()}", 1)
    arrival, first = time.monotonic(), None
    while (waited := time.monotonic() - arrival) < store.timeout.total_seconds():
        post: dict[str, Any] = json.loads(store.get(key)) if store.check([key]) else {"count": 0}
        first = first or post
        is_current = post != first or post.get("fingerprint") == fingerprint
        if post["count"] >= count and post["done"] and (is_current or waited > _GRACE_SECONDS):
            return post
        time.sleep(_POLL_SECONDS)
    return None
