"""Saving in a distributed run: rank 0 writes, and the others wait for it.

Rank 0 may be the only caller, so it waits for nobody: it posts its progress in the job's key-value store.
"""

import hashlib
import json
import os
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from neuraltypes.atomic_files import StrPath
from neuraltypes.configs.stored_configs import config_to_store
from neuraltypes.models.artifacts import pack
from neuraltypes.models.errors import ArchiveError

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_POLL_SECONDS = 0.01
_GRACE_SECONDS = 10.0
"""How long a rank that cannot tell whether a finished save is its own gives rank 0 to start another."""


def save_once(model: nn.Module, path: StrPath, write: Callable[[dict[str, Any]], None]) -> None:
    """Call `write` with the whole state dict in one process, and return in each when it has."""
    if not (dist.is_available() and dist.is_initialized()):
        return write(model.state_dict())
    store = dist.distributed_c10d._get_default_store()
    key, marks = f"neuraltypes/save/{os.path.normpath(path)}", _marks(model)
    if dist.get_rank() == 0:
        with _posting(store, key, marks):
            write(_gathered(model.state_dict()))
    else:
        _gathered(model.state_dict())
        _wait(store, key, marks, path)


def _gathered(state: dict[str, Any]) -> dict[str, Any]:
    """Every rank takes part in gathering a sharded tensor, and only rank 0 keeps the result."""
    for name, value in state.items():
        if _is_sharded(value):
            whole = value.full_tensor()
            state[name] = whole.cpu() if dist.get_rank() == 0 else None
    return state


def _is_sharded(value: object) -> bool:
    return hasattr(value, "full_tensor")  # importing DTensor to ask would take a second


def _marks(model: nn.Module) -> dict[str, Any]:
    """What tells this save from one that rank 0 has made alone."""
    collectives, rest = 0, None
    with suppress(RuntimeError):  # not every backend counts them
        collectives = dist.distributed_c10d._get_default_group()._get_sequence_number_for_group()  # type: ignore[attr-defined]
    with suppress(Exception):  # rank 0 meets it again as it writes, and tells the others
        config = config_to_store(model).config
        rest = list(pack(model, config)[0]), config
    weights = _checksum(model.parameters())
    return {
        "collectives": collectives,
        "caller": _digest([(frame.f_code.co_name, line) for frame, line in traceback.walk_stack(None)]),
        "weights": weights,
        "model": _digest([weights, rest]),
        "buffers": _checksum(model.buffers()),
    }


def _checksum(tensors: Iterable[Tensor]) -> str:
    """Sums of bits, which are exact, and are taken where the tensors are."""
    dense = (t for t in tensors if type(t) in (Tensor, nn.Parameter) and t.layout is torch.strided)
    flat = (
        t.detach().contiguous().flatten() for t in dense if t.numel() and not (t.is_meta or t.is_quantized)
    )
    words = (values.view(_WORDS.get(values.itemsize, torch.int64)) for values in flat)
    return _digest([values.sum(dtype=values.dtype).item() for values in words])


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()


@contextmanager
def _posting(store: Any, key: str, marks: dict[str, Any]) -> Iterator[None]:
    post = marks | {"count": store.add(f"{key}/0", 1), "done": False, "error": None}
    store.set(key, json.dumps(post))
    try:
        yield
    except BaseException as error:
        post["error"] = f"{type(error).__name__}: {error}"
        raise
    finally:
        store.set(key, json.dumps(post | {"done": True}))


def _wait(store: Any, key: str, marks: dict[str, Any], path: StrPath) -> None:
    try:
        post = _final_post(store, key, marks)
    except dist.DistNetworkError:
        # The store goes with rank 0, which has saved and left.
        if not os.path.exists(path):
            raise
        return
    if post is None:
        raise TimeoutError(f"rank 0 has not saved {path}. Only rank 0 writes, so give it the same path")
    if post["error"] is not None:
        raise ArchiveError(f"rank 0 could not save {path}: {post['error']}")


def _final_post(store: Any, key: str, marks: dict[str, Any]) -> dict[str, Any] | None:
    count, begun = store.add(f"{key}/{dist.get_rank()}", 1), store.add(f"{key}/0", 0)
    arrival = time.monotonic()
    while (waited := time.monotonic() - arrival) < store.timeout.total_seconds():
        post: dict[str, Any] = json.loads(store.get(key)) if store.check([key]) else {"count": 0}
        if post["count"] >= count and post["done"]:
            same = {name for name in marks if post[name] == marks[name]}
            is_same_file = {"model", "buffers"} <= same
            # Buffers, and a config, may differ between the ranks of a joint save.
            is_same_call = {"collectives", "caller"} <= same and ("weights" in same or post["count"] > begun)
            is_outdated = post["collectives"] < marks["collectives"] and "model" not in same
            if is_same_file or is_same_call or (waited > _GRACE_SECONDS and not is_outdated):
                return post
        time.sleep(_POLL_SECONDS)
    return None
