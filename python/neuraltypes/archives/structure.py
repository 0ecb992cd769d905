"""What a state dict leaves out of a model: dtypes, ties, `requires_grad` flags, modes and buffers.

A save records these by name. A restore imposes them on the model that the constructor has built.
"""

import copy
import hashlib
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import filterfalse
from typing import Any

import torch
from torch import Tensor, nn

from neuraltypes.archives.layer_settings import apply_settings, kind_of, settings_of
from neuraltypes.archives.tensor_memory import is_dense, memory_of, packed

COMPILED = "_orig_mod"
WRAPPERS = frozenset({COMPILED, "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})
"""The names under which torch's wrappers hold a module. Wrapping a module does not rename it here."""
_MAX_SPREAD = 64
"""Views get their strides back only if their memory is at most this many times as large as their values."""


@dataclass(frozen=True)
class TensorEntry:
    """A parameter or a buffer. Entries with equal numbers are one tensor, or views of one storage."""

    dtype: torch.dtype
    shape: tuple[int, ...] | None
    """None for a lazy module's parameter that has no shape yet."""
    requires_grad: bool
    tensor: int
    storage: int | None = None
    """None for a tensor that is not plain memory, such as a sparse or a sharded one."""
    offset: int = 0
    """In bytes, from the start of the storage."""
    stride: tuple[int, ...] = ()
    saved_at: int | None = None
    """For a non-persistent buffer: where its bytes start in the member `BUFFERS`."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape or ()) * self.dtype.itemsize

    @property
    def end(self) -> int:
        """The offset of the first byte after the last value."""
        last = sum((size - 1) * step for size, step in zip(self.shape or (), self.stride, strict=True))
        return self.offset + (last + 1) * self.dtype.itemsize


@dataclass(frozen=True)
class ModuleEntry:
    """Entries with equal numbers are one module."""

    training: bool
    module: int
    kind: str | None = None
    settings: Mapping[str, Any] | None = None
    trainable_before_freeze: Mapping[str, bool] | None = None


type Attributes = Mapping[str, Mapping[str, str | float | None]]
"""By module and name: the description of a function, a number, or None."""


@dataclass(frozen=True)
class Structure:
    tensors: Mapping[str, TensorEntry]
    modules: Mapping[str, ModuleEntry]
    attributes: Attributes | None = None
    """None if the manifest has no such key."""
    libraries: Mapping[str, str] = field(default_factory=dict)
    """The version of each package that the layers came from."""
    fingerprints: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """By container and key: what tells a layer from the others, wherever it stands."""


@dataclass(frozen=True)
class _Slot:
    """Where a module keeps a parameter or a buffer."""

    table: dict[str, Any]
    key: str
    is_persistent: bool

    @property
    def tensor(self) -> Tensor:
        return self.table[self.key]  # type: ignore[no-any-return]


def structure_of(model: nn.Module) -> Structure:
    numbers: dict[int, int] = {}
    modules = {
        name: ModuleEntry(
            bool(module.training),
            numbers.setdefault(id(module), len(numbers)),
            kind_of(module, model),
            settings_of(module) or None,
            vars(module).get("_frozen_grad_map"),
        )
        for name, module in modules_of(model)
    }
    return Structure(_entries(_slots(model)), modules)


def record(model: nn.Module) -> tuple[Structure, bytes]:
    """The model's structure, and the bytes of its non-persistent buffers."""
    found = structure_of(model)
    tensors, data = dict(found.tensors), bytearray()
    starts: dict[bytes, int] = {}  # by digest, since every layer may have a copy of one mask
    for name, slot in _slots(model).items():
        if not slot.is_persistent and tensors[name].storage is not None:
            values = memory_of(packed(slot.tensor))
            start = starts.setdefault(hashlib.sha256(values).digest(), len(data))
            if start == len(data):
                data += values
            tensors[name] = replace(tensors[name], saved_at=start)
    return replace(found, tensors=tensors), bytes(data)


def set_settings(model: nn.Module, saved: Structure) -> None:
    """Give torch's layers their saved settings. One that does not fit the archive keeps its own."""
    changed = [
        (name, module, entry.settings)
        for name, module in modules_of(model)
        if (entry := saved.modules.get(name)) and entry.settings and entry.settings != settings_of(module)
        if entry.kind in (None, kind_of(module, model))
    ]
    misfits = misfit_layers(model, saved) if changed else set()
    for name, module, settings in changed:
        if name not in misfits:
            apply_settings(module, settings)


def misfit_layers(model: nn.Module, saved: Structure) -> set[str]:
    """The modules whose own tensors have other names or shapes than the saved ones."""
    built = {(name, _shape(slot.tensor)) for name, slot in _slots(model).items()}
    stored = {(name, entry.shape) for name, entry in saved.tensors.items()}
    return {name.rpartition(".")[0] for name, _ in built ^ stored}


def convert_modules(model: nn.Module, saved: Structure) -> None:
    """Call `to` on a module that was converted whole, if it has more to convert than its tensors.

    A `LightningModule` keeps its dtype in an attribute, and others keep tensors outside their buffers.
    """
    for name, module in modules_of(model):
        if type(module).to is nn.Module.to and type(module)._apply is nn.Module._apply:
            continue
        prefix, slots = f"{name}." if name else "", _slots(module)
        pairs = [
            (s.tensor, saved.tensors[prefix + n]) for n, s in slots.items() if prefix + n in saved.tensors
        ]
        inexact = [(t.dtype, e.dtype) for t, e in pairs if _has_gradients(t.dtype) or _has_gradients(e.dtype)]
        match list({wanted for _, wanted in inexact}):
            case [dtype] if dtype.is_floating_point and any(own != dtype for own, _ in inexact):
                module.to(dtype)


def share_modules(model: nn.Module, saved: Structure) -> None:
    """Make two names lead to one module if they did at the save, and to two modules if they did not."""
    chosen: dict[int, nn.Module] = {}
    taken: set[int] = set()

    def visit(parent: nn.Module, prefix: str) -> None:
        for key, child in list(parent._modules.items()):
            if child is None:
                continue
            name = _unwrapped(prefix + key)
            if key not in WRAPPERS and name in saved.modules:
                if (number := saved.modules[name].module) not in chosen:
                    chosen[number] = copy.deepcopy(child) if id(child) in taken else child
                    taken.add(id(child))
                if chosen[number] is not child and type(chosen[number]) is type(child):
                    child = parent._modules[key] = chosen[number]
            visit(child, f"{name}.")

    visit(model, "")


def lay_out_tensors(model: nn.Module, saved: Structure, *, only_shared: bool = False) -> None:
    """Give each tensor its saved dtype, strides and ties. It keeps its values, converted if need be."""
    slots = _slots(model)
    built = _entries(slots)
    groups: dict[object, dict[str, TensorEntry]] = defaultdict(dict)
    for name, slot in slots.items():
        if (entry := saved.tensors.get(name)) is None:
            continue
        if entry.shape != built[name].shape or entry.shape is None or not is_dense(slot.tensor):
            _convert(slot, entry.dtype)
        elif entry.storage is None:
            groups["tensor", entry.tensor, slot.tensor.device][name] = entry
        else:
            groups["storage", entry.storage, slot.tensor.device][name] = entry
    sharers: dict[object, set[str]] = defaultdict(set)
    for name, entry in built.items():
        sharers[_memory(entry)].add(name)
    reused: set[int] = set()
    for group in groups.values():
        is_wanted = len(group) > 1 or not only_shared
        if is_wanted and not _is_laid_out(group, built, sharers[_memory(built[next(iter(group))])]):
            _reallocate(group, slots, reused)
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()  # on a GPU, cuDNN decides where its weights lie


def set_modes(model: nn.Module, saved: Structure) -> None:
    """Put each module in its saved mode. One that overrides `train` has that called, for its side effects."""
    known = [
        (module, saved.modules[name].training) for name, module in modules_of(model) if name in saved.modules
    ]
    for module, training in known:
        if module.training != training or (not training and type(module).train is not nn.Module.train):
            module.train(training)
    for module, training in known:  # a call on one module has also reached those that it shares with another
        module.training = training


def set_flags(model: nn.Module, saved: Structure) -> None:
    """Give each tensor its saved `requires_grad`."""
    for name, slot in _slots(model).items():
        if name in saved.tensors and slot.tensor.is_leaf:
            slot.tensor.requires_grad = saved.tensors[name].requires_grad and _has_gradients(
                slot.tensor.dtype
            )
    for name, module in modules_of(model):
        if name in saved.modules:
            vars(module).pop("_frozen_grad_map", None)
            if (before := saved.modules[name].trainable_before_freeze) is not None:
                vars(module)["_frozen_grad_map"] = dict(before)


def fill_buffers(model: nn.Module, saved: Structure, data: bytes) -> None:
    """Give the non-persistent buffers their saved values, if they have the saved shapes."""
    slots = _slots(model)
    for name, built in _entries(slots).items():
        entry, slot = saved.tensors.get(name), slots[name]
        if entry is None or entry.saved_at is None or slot.is_persistent:
            continue
        has_room = built.storage is not None or slot.tensor.is_meta
        if has_room and (entry.shape, entry.dtype) == (built.shape, built.dtype):
            values = torch.empty(slot.tensor.shape, dtype=entry.dtype, device="cpu")
            memory_of(values)[:] = memoryview(data)[entry.saved_at : entry.saved_at + entry.nbytes]
            if slot.tensor.is_meta:
                slot.table[slot.key] = values.to(torch.get_default_device())
            else:
                slot.tensor.detach().copy_(values)


def modules_of(model: nn.Module) -> list[tuple[str, nn.Module]]:
    return [(_unwrapped(name), module) for name, module in model.named_modules(remove_duplicate=False)]


def _unwrapped(name: str) -> str:
    if "_mod" not in name:  # every wrapper's name has that, and a restore comes here very often
        return name
    return ".".join(filterfalse(WRAPPERS.__contains__, name.split(".")))


def _slots(model: nn.Module) -> dict[str, _Slot]:
    return {
        f"{name}.{key}" if name else key: _Slot(table, key, key not in module._non_persistent_buffers_set)
        for name, module in modules_of(model)
        for table in (module._parameters, module._buffers)
        for key, tensor in table.items()
        if tensor is not None
    }


def _entries(slots: Mapping[str, _Slot]) -> dict[str, TensorEntry]:
    tensors: dict[int, int] = {}
    storages: dict[torch.UntypedStorage, int] = {}
    entries = {}
    for name, slot in slots.items():
        tensor = slot.tensor
        entry = TensorEntry(
            tensor.dtype, _shape(tensor), tensor.requires_grad, tensors.setdefault(id(tensor), len(tensors))
        )
        if has_own_values(tensor):
            entry = replace(
                entry,
                storage=storages.setdefault(tensor.untyped_storage(), len(storages)),
                offset=int(tensor.storage_offset()) * tensor.itemsize,
                stride=tensor.stride(),
            )
        entries[name] = entry
    return entries


def _shape(tensor: Tensor) -> tuple[int, ...] | None:
    return None if nn.parameter.is_lazy(tensor) or tensor.is_nested else tuple(tensor.shape)


def has_own_values(tensor: Tensor) -> bool:
    """Whether each element has a place of its own in memory, unlike those of an expanded tensor."""
    return (
        is_dense(tensor)
        and not (tensor.is_meta or tensor.is_conj() or tensor.is_neg())
        and all(
            size == 1 or (size and step) for size, step in zip(tensor.shape, tensor.stride(), strict=True)
        )
    )


def _memory(entry: TensorEntry) -> object:
    return ("tensor", entry.tensor) if entry.storage is None else ("storage", entry.storage)


def _is_laid_out(
    group: Mapping[str, TensorEntry], built: Mapping[str, TensorEntry], sharers: set[str]
) -> bool:
    """Whether a saved group was built as it was saved. `sharers` have the memory of its first tensor."""
    has_strides = next(iter(group.values())).storage is not None
    own = [built[name] for name in group]
    return sharers == set(group) and _pattern(own, has_strides) == _pattern(group.values(), has_strides)


def _pattern(group: Iterable[TensorEntry], has_strides: bool) -> list[object]:
    entries, numbers = list(group), dict[int, int]()
    start = min(entry.offset for entry in entries)
    return [
        (e.dtype, numbers.setdefault(e.tensor, len(numbers)), has_strides and (e.offset - start, e.stride))
        for e in entries
    ]


@torch.no_grad()
def _reallocate(group: Mapping[str, TensorEntry], slots: Mapping[str, _Slot], reused: set[int]) -> None:
    """Move the tensors of a saved group into new memory. `reused` holds the parameters already moved."""
    entries, storage, start = list(group.values()), None, 0
    if entries[0].storage is not None:
        start = min(entry.offset for entry in entries)
        start -= start % max(entry.dtype.itemsize for entry in entries)
        size = max(entry.end for entry in entries) - start
        if size <= _MAX_SPREAD * sum(entry.nbytes for entry in entries):
            device = slots[next(iter(group))].tensor.device
            storage = torch.zeros(size, dtype=torch.uint8, device=device).untyped_storage()
    made: dict[object, Tensor] = {}
    initial = {name: slots[name].tensor.detach() for name in group}
    for name, entry in group.items():
        slot, old = slots[name], slots[name].tensor
        key = entry.tensor, isinstance(old, nn.Parameter)
        if key not in made:
            if storage is None:
                values = initial[name].to(entry.dtype, copy=True)
            else:
                place = (entry.offset - start) // entry.dtype.itemsize, old.shape, entry.stride
                values = old.new_empty(0, dtype=entry.dtype).set_(storage, *place).copy_(initial[name])
            if isinstance(old, nn.Parameter):
                values = _with_data(copy.deepcopy(old) if id(old) in reused else old, values)
                reused.add(id(old))
            made[key] = values
        slot.table[slot.key] = made[key]


def _convert(slot: _Slot, dtype: torch.dtype) -> None:
    tensor = slot.tensor
    if tensor.dtype == dtype or tensor.is_quantized:
        return
    if nn.parameter.is_lazy(tensor) or (isinstance(tensor, nn.Parameter) and is_dense(tensor)):
        _with_data(tensor, tensor.data.to(dtype))
    elif isinstance(tensor, nn.Parameter):
        slot.table[slot.key] = nn.Parameter(tensor.detach().to(dtype), requires_grad=False)
    else:
        slot.table[slot.key] = tensor.detach().to(dtype)


def _with_data(parameter: Tensor, values: Tensor) -> Tensor:
    """As in `Module.to`, the object stays, since the constructor may have put it in a list or a hook."""
    parameter.requires_grad = parameter.requires_grad and _has_gradients(values.dtype)
    parameter.data = values
    return parameter


def _has_gradients(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex
