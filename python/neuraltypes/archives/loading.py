"""Builds a model and loads its weights without the work whose result the weights would overwrite.

The constructor and `load_state_dict` run unchanged, under a mode that sees their torch calls. It postpones
random fills, and has a parameter's `copy_` read from the file. Any other use of a tensor that is waiting for
its values first gets them.
"""

import re
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.overrides import TorchFunctionMode

from neuraltypes.archives.checkpoint import Checkpoint
from neuraltypes.archives.random_fills import RandomFills
from neuraltypes.models.errors import ArchiveError

_INITIALISERS = {
    name: vars(nn.init)[name] for name in ["uniform_", "normal_", "kaiming_uniform_", "constant_"]
}
"""Those of `nn.init` that a mode sees whole. It sees the others as the tensor methods that they call."""
_UPDATES = {Tensor.zero_, Tensor.fill_, Tensor.mul_, Tensor.div_, nn.init.constant_}
_FILLS = {Tensor.uniform_, Tensor.normal_, *_INITIALISERS.values(), *_UPDATES}
_RANDOM_FACTORIES: dict[Any, Callable[[Tensor], object]] = {
    torch.rand: Tensor.uniform_,
    torch.randn: Tensor.normal_,
}
_DRAWS = re.compile(
    "rand|normal|uniform|bernoulli|nomial|poisson|exponential|geometric|cauchy|gamma|dirichlet|gumbel"
    "|dropout|rrelu"
)
"""Finds the calls that may draw random numbers. Finding too many costs only time."""
_BLIND = re.compile(
    "__(get|set|len|hash)__|size|dim|ndimension|numel|stride|element_size|requires_grad_|register_hook"
    "|is_(contiguous|floating_point|complex)|(empty|zeros|ones)_like|detach|view|t|transpose|unsqueeze|chunk"
)
"""Calls that read no values. Those that make views are safe, since it is storages that wait."""
_COMPILED = "_orig_mod"


class Loading(TorchFunctionMode):
    """Build the model and load its `state_dict` inside this. After the block, every tensor has its values."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__()
        self.source = checkpoint.source
        self._checkpoint = checkpoint
        self._fills = RandomFills()
        self._is_on = True
        self._damage: ArchiveError | None = None

    def state_dict(self, model: nn.Module, *, is_lazy: bool) -> dict[str, Any]:
        """The checkpoint: if `is_lazy`, for `model.load_state_dict` alone, and otherwise for any use."""
        self._is_on = False
        try:
            state = _uncompiled(self._checkpoint.outline(), model)
            lazy = _seen_only_by_torch(model, state) if is_lazy else set()
            for storage in set(self._checkpoint.unread) - lazy:
                self._checkpoint.fill(storage)
        finally:
            self._is_on = True
        return state

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        super().__exit__(kind, error, traceback)  # type: ignore[no-untyped-call]
        self._fills.finish()
        if self._damage is not None:
            raise self._damage from None
        if kind is None:
            self._checkpoint.fill_all()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return self._call(func, args, kwargs or {})
        except ArchiveError as error:
            self._damage = error  # load_state_dict turns whatever copy_ raises into a line of its own error
            raise

    def _call(self, func: Any, args: Any, kwargs: Mapping[str, Any]) -> Any:
        name = getattr(func, "__name__", "")
        is_slicing = name == "__getitem__" and type(args[1]) in (int, slice)
        if not self._is_on or is_slicing or _BLIND.fullmatch(name):
            return func(*args, **kwargs)
        if func is Tensor.copy_ and len(args) == 2 and not kwargs and all(map(_is_ordinary, args)):
            return self._copy(*args)
        if "tensor" in kwargs:
            # An initialiser reports itself by its name in nn.init, where transformers puts a wrapper.
            func = _INITIALISERS.get(name, func)
        if func in _FILLS:
            if (tensor := self._postponed(func, args, kwargs)) is not None:
                return tensor
        elif func in _RANDOM_FACTORIES and kwargs.keys() <= {"dtype", "device"}:
            tensor = torch.empty(*args, **kwargs)
            if _can_wait(tensor):
                self._fills.postpone(tensor, _RANDOM_FACTORIES[func])
                return tensor
        if _DRAWS.search(name):
            self._fills.catch_up()
        for tensor in _tensors([*args, *kwargs.values()]):
            if _is_ordinary(tensor):
                self._settle(tensor.untyped_storage())
            elif not nn.parameter.is_lazy(tensor):  # there is no telling which storages it wraps
                self._fills.catch_up()
                self._checkpoint.fill_all()
        return func(*args, **kwargs)

    def _postponed(self, func: Any, args: Any, kwargs: Mapping[str, Any]) -> Tensor | None:
        keywords = dict(kwargs)
        tensor, *rest = args or [keywords.pop("tensor")]
        has_constants = all(isinstance(v, int | float | str | None) for v in [*rest, *keywords.values()])
        if not (has_constants and _can_wait(tensor)):
            return None
        storage = tensor.untyped_storage()
        is_recorded = tensor.requires_grad and torch.is_grad_enabled() and bool(args)  # nn.init turns it off
        if is_recorded or storage in self._checkpoint.unread:
            return None
        if func in _UPDATES and storage not in self._fills.waiting:
            return None
        self._fills.postpone(tensor, lambda alias: func(alias, *rest, **keywords))
        return tensor  # type: ignore[no-any-return]

    def _copy(self, target: Tensor, source: Tensor) -> Tensor:
        into, out_of = target.untyped_storage(), source.untyped_storage()
        is_from_file = (
            out_of in self._checkpoint.unread and into is not out_of and not torch.is_grad_enabled()
        )
        if not is_from_file:
            self._settle(out_of)
        if target.is_contiguous() and target.nbytes == into.nbytes() and target.shape == source.shape:
            self._fills.waiting.pop(into, None)
        self._settle(into)
        if is_from_file:
            self._checkpoint.copy(target, source)
            return target
        return target.copy_(source)

    def _settle(self, storage: UntypedStorage) -> None:
        if storage in self._fills.waiting:
            self._fills.catch_up()
        self._checkpoint.fill(storage)


def _uncompiled(state: dict[str, Any], model: nn.Module) -> dict[str, Any]:
    """A part that was given to `torch.compile` after the constructor has a step too many in its keys."""
    if not any(_COMPILED in key for key in state):
        return state
    modules = {name for name, _ in model.named_modules(remove_duplicate=False)}

    def renamed(key: str) -> str:
        kept: list[str] = []
        for step in key.split("."):
            if step != _COMPILED or ".".join([*kept, step]) in modules:
                kept.append(step)
        return ".".join(kept)

    result = OrderedDict((renamed(key), value) for key, value in state.items())
    result._metadata = {renamed(key): value for key, value in getattr(state, "_metadata", {}).items()}  # type: ignore[attr-defined]
    return result


def _seen_only_by_torch(model: nn.Module, state: Mapping[str, Any]) -> set[UntypedStorage]:
    """Other code might read a storage behind the mode's back: in a thread, or in an extension."""
    if not _is_torchs(model.load_state_dict) or torch.__future__.get_swap_module_params_on_conversion():
        return set()
    # A module's own loading code is given only the keys under its name.
    custom = tuple(
        f"{name}." if name else ""
        for name, module in model.named_modules(remove_duplicate=False)
        if module._load_state_dict_pre_hooks or not _is_torchs(module._load_from_state_dict)
    )
    storages = {key: value.untyped_storage() for key, value in state.items() if _is_ordinary(value)}
    exposed = {storages[key] for key in storages if key.startswith(custom) or key.endswith("_extra_state")}
    return set(storages.values()) - exposed


def _is_torchs(method: object) -> bool:
    return str(getattr(method, "__module__", None)).startswith("torch.nn.modules.")


def _is_ordinary(value: object) -> bool:
    return (
        isinstance(value, Tensor)
        and type(value) in (Tensor, nn.Parameter)
        and value.layout is torch.strided
        and not (value.is_nested or value.is_quantized)
        and torch._C._has_storage(value)
    )


def _can_wait(tensor: Tensor) -> bool:
    is_simple = _is_ordinary(tensor) and tensor.is_cpu and tensor.is_floating_point() and not tensor.is_neg()
    return is_simple and tensor.untyped_storage().resizable()  # it is not once NumPy shares it


def _tensors(values: Iterable[object]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from _tensors(value)
        elif isinstance(value, Tensor):
            yield value
