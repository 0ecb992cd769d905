"""Lets a model run on a copy of its state, which is thrown away afterwards.

Containers, tensors, arrays and random generators are copied. Modules, other objects and closures keep their
identity, and hold the copies for the time being. So each reference to a module still works, whether it is in
a hook, a bound method or a global, and an object needs no support for `copy` or `pickle`.

Globals and class attributes belong to the process, and are left alone. They often record set-up that cannot
run twice, such as the registration of an operator.
"""

import array
import copy
import functools
import random
import sys
import threading
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import chain, compress, filterfalse
from types import BuiltinMethodType, CellType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle

from neuraltypes.running.arguments import tagged_like
from neuraltypes.running.writes import BeforeWrites, storage_of

_COPY_BUDGET = 2**27
"""How many bytes of tensors are copied at once. The rest are copied on write, which slows each operation."""
_SMALL = 2**20
"""A buffer up to this size is always copied: batch norm's kernels do not declare their writes."""

_ATOMS = frozenset({int, float, bool, str, bytes, type(None), torch.dtype, torch.device, torch.Size})
_CONTAINERS = (OrderedDict, defaultdict, dict, list, deque, set)
_MODULE_TABLES = frozenset(key for key, item in vars(nn.Module()).items() if isinstance(item, dict | set))
_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_NOT_STATE = (
    *("asyncio", "concurrent", "enum", "io", "logging", "multiprocessing", "pathlib", "queue", "socket"),
    *("subprocess", "tempfile", "threading", "unittest", "weakref", "lightning", "pytorch_lightning"),
    *("neuraltypes", "torch._dynamo", "torch.distributed", "torch.fx", "torch.utils.data"),
    "torch.utils.tensorboard",
)
"""Objects from these packages are services, data sets or constants that a model only refers to."""


@contextmanager
def copied_state(*owners: object, keep_weights: bool = False) -> Iterator[None]:
    """Run the block with a copy of all the state that `owners` hold.

    With `keep_weights`, parameters are copied too, without their gradients. Those of a large model share
    their memory with the originals, and get their values back if an operator writes to them. Without it, the
    block has the very same parameters, and must not write to them.
    """
    with ExitStack() as stack:
        copier = _Copier(stack, keep_weights)
        with torch._C.DisableTorchFunction():
            copier.swap_in(owners)
        for module in copier.sharded:
            stack.callback(module.reshard)
        if keep_weights and copier.shared:
            stack.enter_context(BeforeWrites((data, partial(_keep, data, stack)) for data in copier.shared))
        yield


def _keep(data: Tensor, stack: ExitStack) -> None:
    stack.callback(torch.inference_mode(data.is_inference())(data.copy_), data.to("cpu", copy=True))


def _refill(table: dict[str, Any], items: dict[str, Any]) -> None:
    table.clear()
    table.update(items)


def cast_from(tensor: Tensor) -> Tensor | None:
    """Return the parameter of which a tensor is a cast, as after `nn.Parameter(...).to(device)`."""
    node = tensor.grad_fn
    if node is None or node.name() != "ToCopyBackward0":
        return None
    source = getattr(node.next_functions[0][0], "variable", None)
    return source if isinstance(source, nn.Parameter) else None


class _Copier:
    """Makes the copies, and notes on `stack` how to give each object its own state back."""

    def __init__(self, stack: ExitStack, keep_weights: bool) -> None:
        self.shared: list[Tensor] = []
        """The tensors that were too large to copy."""
        self.sharded: list[Any] = []
        self._stack, self._keep_weights, self._budget = stack, keep_weights, _COPY_BUDGET
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._storages: dict[int | None, torch.UntypedStorage] = {}
        self._waiting: deque[Any] = deque()
        self._hooks: dict[int, FunctionType] = {}
        self._empty_tables: list[Any] = []
        self._modules: list[tuple[nn.Module, dict[str, Any]]] = []
        stack.callback(self._restore_modules)

    def _restore_modules(self) -> None:
        for module, state in self._modules:
            object.__setattr__(module, "__dict__", state)
        for table in filter(None, self._empty_tables):
            table.clear()

    def swap_in(self, owners: tuple[object, ...]) -> None:
        self._copy(owners)
        self._swap_waiting()
        # What a hook records in its closure is kept. Only its references to copied state are redirected.
        for cell in [cell for hook in self._hooks.values() for cell in hook.__closure__ or ()]:
            with suppress(ValueError):  # The variable has no value yet.
                if id(cell.cell_contents) in self._copies or type(cell.cell_contents) is RemovableHandle:
                    self._copy(cell)
        self._swap_waiting()

    def _swap_waiting(self) -> None:
        while self._waiting:
            self._swap(self._waiting.popleft())

    def _copy(self, value: Any) -> Any:
        if type(value) in _ATOMS:
            return value
        if known := self._copies.get(id(value)):
            return known[1]
        cls: type = type(value)
        return self._noted(value, _copier_for(cls)(self, value))

    def _dict(self, value: dict[Any, Any]) -> Any:
        if not _ATOMS.issuperset(map(type, value)):
            return self._container(value, dict)
        return self._entries(value, value)

    def _module_state(self, state: dict[str, Any]) -> Any:
        """Each module has a dozen tables, most of them empty. It keeps those, and they are emptied later."""
        if known := self._copies.get(id(state)):
            return known[1]
        tables = [*map(state.get, _MODULE_TABLES)]
        self._empty_tables += filterfalse(None, tables)
        others = filterfalse(_MODULE_TABLES.__contains__, state)
        return self._entries(state, chain(compress(_MODULE_TABLES, tables), others))

    def _entries(self, value: dict[Any, Any], keys: Iterable[Any]) -> Any:
        """Return a copy of a dict that has copies of the items under `keys`."""
        copied = self._noted(value, value.copy())
        for key in keys:
            if type(item := copied[key]) not in _ATOMS:
                copied[key] = self._copy(item)
        return copied

    def _noted[T](self, original: T, copied: T) -> T:
        self._copies[id(original)] = original, copied
        return copied

    # What keeps its identity

    def _in_place(self, value: Any) -> Any:
        self._waiting.append(value)
        return value

    def _function(self, function: FunctionType) -> FunctionType:
        self._noted(function, function)
        if id(function) not in self._hooks and not str(function.__module__).startswith("neuraltypes."):
            self._copy(function.__closure__)
        return function

    def _swap(self, owner: Any) -> None:
        cls: Any = type(owner)
        if cls is CellType:
            with suppress(ValueError):
                self._replace(partial(setattr, owner, "cell_contents"), owner.cell_contents)
            return
        if issubclass(cls, nn.Module):
            self._prepare(owner)
        for slot in _slots_of(cls):
            with suppress(AttributeError):  # It is empty.
                self._replace(partial(slot.__set__, owner), slot.__get__(owner))
        try:
            state = object.__getattribute__(owner, "__dict__")
        except AttributeError:
            return
        assign = partial(object.__setattr__, owner, "__dict__")
        # A script module's state is in C++. A traced one only holds another, which has the state.
        if issubclass(cls, torch.jit.ScriptModule) and "_actual_script_module" not in state:
            self._stack.callback(assign, state)
            assign(vars(copy.deepcopy(owner)))
        elif issubclass(cls, nn.Module):
            self._modules.append((owner, state))
            assign(self._module_state(state))
        elif not any(issubclass(type(item), threading.Thread) for item in state.values()):
            try:
                assign(state)
            except AttributeError, TypeError:  # The dict of a `SimpleNamespace` cannot be replaced.
                assign, state = partial(_refill, state), state.copy()
            self._replace(assign, state)

    def _replace(self, assign: Callable[[Any], None], own: Any) -> None:
        assign(self._copy(own))
        self._stack.callback(assign, own)

    def _prepare(self, module: nn.Module) -> None:
        state = vars(module)
        if isinstance(module, nn.modules.lazy.LazyModuleMixin):  # Its first call changes its class.
            self._stack.callback(object.__setattr__, module, "__class__", type(module))
        if hasattr(type(module), "reshard"):  # `fully_shard` must start and end with sharded parameters.
            self.sharded.append(module)
            self.sharded[-1].reshard()
        if "_is_fsdp_managed_module" in state:
            for parameter in module.parameters():
                self._noted(parameter, parameter)
        for table in _HOOK_TABLES:
            if hooks := state.get(table):
                self._hooks |= {id(hook): hook for hook in hooks.values() if type(hook) is FunctionType}

    # What is copied

    def _container(self, value: Any, base: Any) -> Any:
        """Use the methods of the built-in `base`, since a subclass may override them."""
        copied = self._noted(value, base.__new__(type(value)))
        if base is deque:
            deque.__init__(copied, map(self._copy, deque.__iter__(value)), value.maxlen)
        elif base in (list, set):
            base.__init__(copied, map(self._copy, base.__iter__(value)))
        else:
            for key, item in list(base.items(value)):
                base.__setitem__(copied, self._copy(key), self._copy(item))
            if base is defaultdict:
                copied.default_factory = value.default_factory
        if type(value) is not base:
            self._copy_attributes(value, copied)
        return copied

    def _copy_attributes(self, value: Any, copied: Any) -> None:
        cls: type = type(value)
        for slot in _slots_of(cls):
            with suppress(AttributeError):
                slot.__set__(copied, self._copy(slot.__get__(value)))
        if type(value).__dictoffset__:
            object.__setattr__(copied, "__dict__", self._copy(vars(value)))

    def _tuple(self, value: tuple[Any, ...]) -> tuple[Any, ...]:
        items = [self._copy(item) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        cls = type(value)
        return cls(items) if hasattr(cls, "n_fields") else tuple.__new__(cls, items)

    def _method(self, method: Any) -> Any:
        self._copy(getattr(method, "__func__", None))
        owner = self._copy(method.__self__)
        return method if owner is method.__self__ else getattr(owner, method.__name__)

    def _partial(self, call: partial[Any]) -> partial[Any]:
        copied = self._noted(call, copy.copy(call))
        copied.__setstate__(self._copy((call.func, call.args, call.keywords, vars(call))))  # type: ignore[attr-defined]
        return copied

    def _reference(self, reference: weakref.ref[Any]) -> weakref.ref[Any]:
        """A hook's handle has a weak reference to its table, and an RNN to its weights."""
        target = reference()
        return weakref.ref(self._copy(target)) if isinstance(target, dict | Tensor) else reference

    def _array(self, values: Any) -> Any:
        return (
            values.copy(order="K") if values.flags.writeable and not hasattr(values, "filename") else values
        )

    def _tensor(self, tensor: Tensor) -> Tensor:
        is_weight = isinstance(tensor, nn.Parameter) or (tensor.requires_grad and tensor.is_leaf)
        if is_weight and not self._keep_weights:
            return tensor
        if is_lazy(tensor):
            lazy: Callable[..., Tensor] = type(tensor)
            return lazy(tensor.requires_grad, tensor.data.device, tensor.data.dtype)
        with torch.inference_mode(tensor.is_inference()):
            if tensor.grad_fn is not None and isinstance(tensor._base, nn.Parameter):
                base: Tensor = self._copy(tensor._base)
                return base.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
            if (source := cast_from(tensor)) is not None:
                with torch.enable_grad():
                    cast: Tensor = self._copy(source).to(tensor, copy=True)
                cast.data.copy_(tensor.data)
                return cast
            copied = self._values(tensor.data, is_weight)
            if type(copied) is not type(tensor):
                copied = Tensor._make_subclass(type(tensor), copied)
            copied.requires_grad = is_weight and tensor.requires_grad
        vars(self._noted(tensor, copied)).update(vars(tensor))
        for hook in (tensor._backward_hooks or {}).values() if copied.requires_grad else ():
            copied.register_hook(hook)  # type: ignore[no-untyped-call]
        return tagged_like(tensor, copied)

    def _values(self, data: Tensor, is_weight: bool) -> Tensor:
        """Copy whole storages, so that tensors which share memory still do."""
        is_plain = type(data) is Tensor and data.layout is torch.strided
        if not is_plain or data.is_nested or data.is_quantized or data.is_conj() or data.is_meta:
            return data.clone() if self._fits_budget(data.numel() * data.element_size(), is_weight) else data
        key, storage = storage_of(data), data.untyped_storage()
        if key not in self._storages:
            if not self._fits_budget(storage.nbytes(), is_weight):
                self._storages[key] = storage
            elif data.nbytes == storage.nbytes() and data.is_contiguous():  # This way is three times as fast.
                self._storages[key] = (copied := data.clone()).untyped_storage()
                return copied
            else:
                self._storages[key] = storage.clone()  # type: ignore[no-untyped-call]
        if self._storages[key] is storage:
            self.shared.append(data.data)
            return data
        return data.new_empty(0).set_(self._storages[key], data.storage_offset(), data.shape, data.stride())

    def _fits_budget(self, size: int, is_weight: bool) -> bool:
        self._budget -= size
        return self._budget >= 0 or (size <= _SMALL and not is_weight)


@functools.lru_cache(maxsize=4096)
def _copier_for(cls: type) -> Callable[[_Copier, Any], Any]:
    if cls is dict:
        return _Copier._dict
    if base := next((base for base in _CONTAINERS if issubclass(cls, base)), None):
        return partial(_Copier._container, base=base)
    ways: list[tuple[Any, Callable[[_Copier, Any], Any]]] = [
        (Tensor, _Copier._tensor),
        (nn.Module | CellType, _Copier._in_place),
        (tuple, _Copier._tuple),
        (FunctionType, _Copier._function),
        (MethodType | BuiltinMethodType, _Copier._method),
        (partial, _Copier._partial),
        (weakref.ref, _Copier._reference),
        (torch.Generator, lambda _, generator: generator.clone_state()),
        (type | ModuleType | random.SystemRandom, _itself),
        (random.Random | bytearray | array.array, _deep_copy),
    ]
    if numpy := sys.modules.get("numpy"):
        ways += [
            (numpy.ndarray, _Copier._array),
            (numpy.random.Generator | numpy.random.RandomState, _deep_copy),
        ]
    if way := next((way for kinds, way in ways if issubclass(cls, kinds)), None):
        return way
    packages = tuple(f"{package}." for package in _NOT_STATE)
    is_state = not any(f"{base.__module__}.".startswith(packages) for base in cls.__mro__)
    return _Copier._in_place if is_state else _itself


def _itself(_: _Copier, value: Any) -> Any:
    return value


def _deep_copy(_: _Copier, value: Any) -> Any:
    return copy.deepcopy(value)


@functools.lru_cache(maxsize=4096)
def _slots_of(cls: type) -> list[MemberDescriptorType]:
    owners = [vars(base) for base in cls.__mro__ if "__slots__" in vars(base)]
    return [slot for owner in owners for slot in owner.values() if type(slot) is MemberDescriptorType]
