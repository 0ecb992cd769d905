"""Saving in a distributed run: rank 0 writes, and the other ranks wait for it.

Rank 0 may be the only caller, so there can be no barrier. Instead it keeps a log of its saves in the job's
key-value store, and each other rank waits until the log has a finished save that matches its own call.
Counting the calls would not do: rank 0 may have made more, and torchrun keeps the store across restarts.
"""

import hashlib
import json
import os
import time
import traceback
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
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

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_POLL_SECONDS = 0.01
_GRACE_SECONDS = 10.0
"""How long a rank that cannot tell whether a finished save is its own gives rank 0 to start another."""


@dataclass
class _Save:
    """One rank's call of `save_to`."""

    collectives: int
    """How many the default process group had run."""
    stack: str
    """A digest of the Python stack."""
    weights: str
    """A digest of the parameters."""
    contents: str
    """A digest of the parameters, the buffers, the config and the artifacts."""
    began: float = field(default_factory=time.time)
    ended: float | None = None
    error: str | None = None


_LOGS: defaultdict[str, deque[_Save]] = defaultdict(lambda: deque(maxlen=256))
"""On rank 0: its latest saves, by path."""
_LAST_MATCHED: dict[str, float] = {}
"""On the other ranks: when the save that they last waited for began, by path."""


def save_once(model: nn.Module, path: StrPath, write: Callable[[State], None]) -> None:
    """Call `write` with the whole state dict on rank 0. Every rank returns when that has finished."""
    if not (dist.is_available() and dist.is_initialized()):
        return write(model.state_dict())
    store = dist.distributed_c10d._get_default_store()
    key, save = f"neuraltypes/saves/{os.path.normpath(path)}", _this_save(model)
    if dist.get_rank() == 0:
        with _logged(store, key, save):
            write(_gathered(model.state_dict()))
    else:
        _gathered(model.state_dict())
        _wait(store, key, save, path)


def _gathered(state: State) -> State:
    """Every rank takes part in gathering the sharded tensors, and only rank 0 gets them."""
    # DTensor is slow to import, so it is known by its method.
    sharded = [key for key, value in state.items() if hasattr(value, "full_tensor")]
    if sharded:
        from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

        # Given the model itself, torch would rename its keys, and drop or refuse the rest of its state.
        holder = nn.Module()
        for number, key in enumerate(sharded):
            holder.register_buffer(str(number), state[key])
        whole = get_model_state_dict(holder, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
        state.update({sharded[int(number)]: tensor for number, tensor in whole.items()})
    return state


def _this_save(model: nn.Module) -> _Save:
    collectives, files = 0, None
    with suppress(RuntimeError):  # not every backend counts them
        collectives = dist.distributed_c10d._get_default_group()._get_sequence_number_for_group()  # type: ignore[attr-defined]
    with suppress(Exception):  # rank 0 gets the same error when it writes, and logs it for the others
        config = config_to_store(model).config
        files = list(pack(model, config)[0]), config
    stack = _digest([(frame.f_code.co_name, line) for frame, line in traceback.walk_stack(None)])
    weights = _checksum(model.parameters())
    return _Save(collectives, stack, weights, _digest([weights, _checksum(model.buffers()), files]))


def _checksum(tensors: Iterable[Tensor]) -> str:
    """Sums the bits as integers, which is exact and copies no tensor off its device."""
    flat = (t.detach().contiguous().flatten() for t in tensors if is_dense(t) and t.numel() and not t.is_meta)
    integers = (values.view(_INTEGERS.get(values.itemsize, torch.int64)) for values in flat)
    return _digest([values.sum(dtype=values.dtype).item() for values in integers])


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


@contextmanager
def _logged(store: Any, key: str, save: _Save) -> Iterator[None]:
    def publish() -> None:
        store.set(key, json.dumps(list(map(asdict, _LOGS[key]))))

    _LOGS[key].append(save)
    publish()
    try:
        yield
    except BaseException as error:
        save.error = f"{type(error).__name__}: {error}"
        raise
    finally:
        save.ended = time.time()
        publish()


def _wait(store: Any, key: str, own: _Save, path: StrPath) -> None:
    try:
        save = _matching_save(store, key, own)
    except dist.DistNetworkError:  # rank 0 hosts the store, and has saved and exited
        if not os.path.exists(path):
            raise
        return
    if save is None:
        raise TimeoutError(f"rank 0 has not saved {path}. Only rank 0 writes, so give it the same path")
    _LAST_MATCHED[key] = save.began
    if save.error is not None:
        raise ArchiveError(f"rank 0 could not save {path}: {save.error}")


def _matching_save(store: Any, key: str, own: _Save) -> _Save | None:
    """Poll rank 0's log until a save that matches `own` has finished, or until the store's timeout."""
    start, log = time.monotonic(), _unmatched_saves(store, key)
    over_on_arrival = {save.began for save in log if save.ended}
    while (waited := time.monotonic() - start) < store.timeout.total_seconds():
        for save in log:
            if _matches(save, own, was_over=save.began in over_on_arrival, is_latest=save is log[-1]):
                return save
        similar = [s for s in log if s.collectives == own.collectives or s.contents == own.contents]
        if similar and log[-1].ended and waited > _GRACE_SECONDS:
            return similar[-1]
        time.sleep(_POLL_SECONDS)
        log = _unmatched_saves(store, key)
    return None


def _unmatched_saves(store: Any, key: str) -> list[_Save]:
    log = json.loads(store.get(key)) if store.check([key]) else []
    return [_Save(**fields) for fields in log if fields["began"] > _LAST_MATCHED.get(key, 0)]


def _matches(save: _Save, own: _Save, *, was_over: bool, is_latest: bool) -> bool:
    """Whether rank 0's `save` has finished, and either is the same call as `own` or left the same file."""
    if save.ended is None or (was_over and save.ended <= IMPORTED_AT):  # that one is from before a restart
        return False
    # The ranks of one call may differ in their buffers and configs, and even in their weights.
    is_same_place = (save.collectives, save.stack) == (own.collectives, own.stack)
    is_same_call = is_same_place and (save.weights == own.weights or not was_over)
    return is_same_call or (is_latest and save.contents == own.contents)
