"""Saving in a distributed run: rank 0 writes, and the others wait for it.

Rank 0 may be the only caller, so it waits for nobody. It posts a log of its saves in the job's key-value
store, and each other rank looks there for the save that it has been asked to make. Nothing is counted in the
store, because torchrun keeps the store when it restarts the processes.
"""

import hashlib
import json
import os
import time
import traceback
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from neuraltypes.archives.portable_state import State
from neuraltypes.archives.tensor_memory import is_dense
from neuraltypes.atomic_files import StrPath
from neuraltypes.configs.stored_configs import config_to_store
from neuraltypes.models import IMPORTED_AT
from neuraltypes.models.artifacts import pack
from neuraltypes.models.errors import ArchiveError

type Post = dict[str, Any]

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_POLL_SECONDS = 0.01
_GRACE_SECONDS = 10.0
"""How long a rank that cannot tell whether a finished save is its own gives rank 0 to start another."""

_LOGS: defaultdict[str, deque[Post]] = defaultdict(lambda: deque(maxlen=256))
"""On rank 0: its latest saves, by path."""
_TAKEN: dict[str, float] = {}
"""On the other ranks: when the save began that they last waited for, by path."""


def save_once(model: nn.Module, path: StrPath, write: Callable[[State], None]) -> None:
    """Call `write` with the whole state dict in one process, and return in each when it has."""
    if not (dist.is_available() and dist.is_initialized()):
        return write(model.state_dict())
    store = dist.distributed_c10d._get_default_store()
    key, marks = f"neuraltypes/saves/{os.path.normpath(path)}", _marks(model)
    if dist.get_rank() == 0:
        with _posting(store, key, marks):
            write(_gathered(model.state_dict()))
    else:
        _gathered(model.state_dict())
        _wait(store, key, marks, path)


def _gathered(state: State) -> State:
    """Every rank takes part in gathering the sharded tensors, and only rank 0 gets them."""
    sharded = [
        key for key, value in state.items() if hasattr(value, "full_tensor")
    ]  # DTensor is slow to import
    if sharded:
        from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

        # Given the model itself, torch would rename its keys, and drop or refuse the rest of its state.
        holder = nn.Module()
        for number, key in enumerate(sharded):
            holder.register_buffer(str(number), state[key])
        whole = get_model_state_dict(holder, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
        state.update({sharded[int(number)]: tensor for number, tensor in whole.items()})
    return state


def _marks(model: nn.Module) -> Post:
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
        "model": _digest([weights, _checksum(model.buffers()), rest]),
    }


def _checksum(tensors: Iterable[Tensor]) -> str:
    """Sums of bits, which are exact, and are taken where the tensors are."""
    flat = (t.detach().contiguous().flatten() for t in tensors if is_dense(t) and t.numel() and not t.is_meta)
    words = (values.view(_WORDS.get(values.itemsize, torch.int64)) for values in flat)
    return _digest([values.sum(dtype=values.dtype).item() for values in words])


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


@contextmanager
def _posting(store: Any, key: str, marks: Post) -> Iterator[None]:
    post = marks | {"began": time.time(), "ended": None, "error": None}
    _LOGS[key].append(post)
    store.set(key, json.dumps(list(_LOGS[key])))
    try:
        yield
    except BaseException as error:
        post["error"] = f"{type(error).__name__}: {error}"
        raise
    finally:
        post["ended"] = time.time()
        store.set(key, json.dumps(list(_LOGS[key])))


def _wait(store: Any, key: str, marks: Post, path: StrPath) -> None:
    try:
        post = _own_post(store, key, marks)
    except dist.DistNetworkError:
        # The store goes with rank 0, which has saved and left.
        if not os.path.exists(path):
            raise
        return
    if post is None:
        raise TimeoutError(f"rank 0 has not saved {path}. Only rank 0 writes, so give it the same path")
    _TAKEN[key] = post["began"]
    if post["error"] is not None:
        raise ArchiveError(f"rank 0 could not save {path}: {post['error']}")


def _own_post(store: Any, key: str, marks: Post) -> Post | None:
    def new_posts() -> list[Post]:
        log = json.loads(store.get(key)) if store.check([key]) else []
        return [post for post in log if post["began"] > _TAKEN.get(key, 0)]

    arrival, earlier = time.monotonic(), {post["began"] for post in new_posts() if post["ended"]}
    while (waited := time.monotonic() - arrival) < store.timeout.total_seconds():
        posts, likely = new_posts(), None
        for post in (post for post in posts if post["ended"]):
            same = {name for name in marks if post[name] == marks[name]}
            is_fresh = post["began"] not in earlier
            # The buffers and the config, and even the weights, may differ between the ranks of a joint save.
            is_same_call = {"collectives", "caller"} <= same and ("weights" in same or is_fresh)
            is_same_file = "model" in same and post is posts[-1]
            is_from_this_run = is_fresh or post["ended"] > IMPORTED_AT
            if is_from_this_run and (is_same_call or is_same_file):
                return post
            likely = post if same & {"collectives", "model"} else likely
        if likely and posts[-1]["ended"] and waited > _GRACE_SECONDS:
            return likely
        time.sleep(_POLL_SECONDS)
    return None
