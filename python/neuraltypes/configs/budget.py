"""Stops an untrusted config that builds far more than its archive holds, such as `layers: 100000000`.

The config cannot be judged beforehand, since only the constructor knows what its numbers mean. So this
counts modules and tensors while the constructor makes them.
"""

import inspect
import math
import threading
import weakref
from collections import Counter
from collections.abc import Callable
from itertools import chain, zip_longest
from types import FrameType
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from neuraltypes.configs.harmless import only_computes
from neuraltypes.torch_internals.call_events import on_calls

# Correct models also make what they do not save: masks, tables of positions, activations, tied weights.
SPARE_BYTES, BYTES_PER_STORED_BYTE = 2**30, 8
SPARE_PARTS, PARTS_PER_STORED_TENSOR = 20_000, 50

_GETTERS = {"__get__", "dim", "size", "numel"}
_FACTORIES = {
    *("empty", "zeros", "ones", "full", "new_empty", "new_zeros", "new_ones", "new_full", "eye"),
    *("rand", "randn", "randint", "randperm", "normal", "arange", "linspace", "logspace"),
}
"""Constructors call these often, so their sizes come from their arguments, not from a meta-device call."""


class Budget(TorchFunctionMode):
    """Inside this mode, the call that exceeds a limit raises `refusal(description)`."""

    def __init__(self, tensors: int, nbytes: int, refusal: Callable[[str], Exception]) -> None:
        """The archive holds `tensors` tensors in `nbytes` bytes."""
        super().__init__()
        self._max_parts = SPARE_PARTS + PARTS_PER_STORED_TENSOR * tensors
        self._max_bytes = SPARE_BYTES + BYTES_PER_STORED_BYTE * nbytes
        self._refusal, self._thread = refusal, threading.get_ident()
        self._modules = self._bytes = 0
        self._calls: Counter[str] = Counter()
        self._alive: dict[int, weakref.ref[torch.UntypedStorage]] = {}

    def __enter__(self) -> Self:
        # A list of activations makes no tensor and registers nothing, so no hook of torch's would see it.
        methods = nn.Module.__init__, nn.Module.__setstate__, nn.Module.add_module
        self._subscriptions = [on_calls(inspect.unwrap(each).__code__, self._add_part) for each in methods]
        return super().__enter__()  # type: ignore[no-any-return,no-untyped-call]

    def __exit__(self, *exception: object) -> None:
        super().__exit__(*exception)  # type: ignore[no-untyped-call]
        for subscription in self._subscriptions:
            subscription.remove()
        self._alive.clear()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name in _GETTERS:
            return func(*args, **kwargs)
        with torch._C.DisableTorchFunction():  # other modes must not take this for a use of the tensors
            self._check_call(func, name, args, kwargs)
        result = func(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            if _has_memory(result):
                self._count(result.untyped_storage())
        return result

    def _check_call(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> None:
        tensors = list(filter(_has_memory, (*args, *kwargs.values())))
        for tensor in tensors:  # no mode sees `torch.Tensor(n, n)`, but its memory is not touched yet
            self._count(tensor.untyped_storage())
        if name in _FACTORIES:
            more = _elements(name, args, kwargs) * getattr(kwargs.get("dtype"), "itemsize", 4)
        else:
            more = _may_allocate(name, args, kwargs, tensors)
        if self._bytes + more > self._max_bytes and not _is_for_meta(kwargs):
            more = more if name in _FACTORIES else _bytes_on_meta(func, args, kwargs)
            if more:  # After a refusal, the exit of a `no_grad` block comes here too, and it must run.
                self._check(more)

    def _add_part(self, frame: FrameType) -> None:
        if threading.get_ident() == self._thread:
            self._calls[frame.f_code.co_name] += 1
            self._modules = max(self._calls.values())  # not the sum: most are made and then added
            self._check(0)

    def _count(self, storage: torch.UntypedStorage) -> None:
        if (key := id(storage)) not in self._alive:
            size = 0 if storage.device.type == "meta" else storage.nbytes()
            self._alive[key] = weakref.ref(storage, lambda _: self._release(key, size))
            self._bytes += size
            self._check(0)

    def _release(self, key: int, size: int) -> None:
        self._alive.pop(key, None)
        self._bytes -= size

    def _check(self, more_bytes: float) -> None:
        if self._bytes + more_bytes > self._max_bytes:
            raise self._refusal(f"more than {self._max_bytes / 2**30:.1f} GiB of tensors")
        if self._modules + len(self._alive) > self._max_parts:
            raise self._refusal(f"more than {self._max_parts:,} modules and tensors")


def _has_memory(value: object) -> bool:
    return type(value) in (Tensor, nn.Parameter) and torch._C._has_storage(value)  # type: ignore[arg-type]


def _is_for_meta(kwargs: dict[str, Any]) -> bool:
    return str(kwargs.get("device") or torch.get_default_device()) == "meta"


def _may_allocate(name: str, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]) -> float:
    """A generous guess at the bytes of a result, which may repeat a tensor or broadcast it with another."""
    is_in_place = name.endswith("_") and not name.endswith("__")
    if is_in_place or any(tensor.is_meta for tensor in tensors):
        return 0
    lengths = [
        number
        for value in (*args, *kwargs.values())
        for number in (value[:8] if isinstance(value, list | tuple) else [value])
        if type(number) is int and 1 < number < 2**63
    ]
    shapes = [tensor.shape[::-1] for tensor in tensors if not tensor.is_nested]
    lengths += chain(*shapes) if name == "outer" else map(max, zip_longest(*shapes, fillvalue=1))
    return 8 * math.prod(map(float, lengths))


def _bytes_on_meta(func: Any, args: Any, kwargs: dict[str, Any]) -> int:
    """The new memory in the result of one of torch's operators, from a call on the meta device."""
    if not (only_computes(func) or inspect.ismethoddescriptor(func)):
        return 0
    inputs: list[Tensor] = []

    def stand_in(tensor: Tensor) -> Tensor:
        inputs.append(torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta"))
        return inputs[-1]

    try:
        args, kwargs = tree_map_only(Tensor, stand_in, (args, kwargs))
        result = func(*args, **kwargs | ({"device": "meta"} if "device" in kwargs or not inputs else {}))
        storage: torch.UntypedStorage = result.untyped_storage()
    except Exception:  # noqa: BLE001  (then the result is counted once it exists)
        return 0
    return 0 if any(storage is each.untyped_storage() for each in inputs) else storage.nbytes()


def _elements(name: str, args: Any, kwargs: dict[str, Any]) -> float:
    """How many elements one of the `_FACTORIES` is about to allocate."""
    numbers: list[float] = [value for value in args if type(value) in (int, float)]
    shape = kwargs.get("size", next((value for value in args if isinstance(value, list | tuple)), numbers))
    if name == "arange":
        named = dict(zip(["start", "end", "step"], numbers, strict=False)) | kwargs
        start, end = (named.get("start", 0), named["end"]) if "end" in named else (0, named.get("start", 0))
        shape = [(end - start) / (named.get("step") or 1)]
    elif name in ("linspace", "logspace"):
        shape = [kwargs["steps"]] if "steps" in kwargs else numbers[2:3]
    elif name == "eye":
        shape = (numbers * 2)[:2]
    return math.prod(length for length in shape if type(length) in (int, float))
