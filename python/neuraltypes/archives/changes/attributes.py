"""The state of a model that is neither in its state dict nor a setting of one of torch's layers.

That is its non-persistent buffers, its plain tensor attributes, and the functions that its attributes hold.
"""

import functools
import hashlib
import io
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from neuraltypes.archives.changes.attribute_uses import model_attributes
from neuraltypes.archives.changes.function_attributes import description_of
from neuraltypes.archives.changes.replacements import Upgrades
from neuraltypes.archives.checkpoint import write_checkpoint
from neuraltypes.archives.layer_settings import is_torchs
from neuraltypes.archives.portable_state import State, portable
from neuraltypes.archives.structure import Attributes, Structure, has_own_values, modules_of
from neuraltypes.archives.tensor_memory import is_dense, memory_of, packed, unexpanded
from neuraltypes.configs.constructors import unsaved_names


def record(model: nn.Module) -> tuple[Attributes, bytes]:
    """The attributes for the manifest, and the member `OTHER_TENSORS`, which is empty if there are none."""
    modules, attributes, tensors = dict(modules_of(model)), {}, dict[str, Tensor]()
    names_in: Callable[[type], set[str]] = functools.cache(model_attributes)
    # Any tensor under these modules may have been made from an argument that no archive may hold.
    secretive = tuple(f"{name}.".lstrip(".") for name, m in modules.items() if unsaved_names(type(m)))
    unsaved = {"is_full_backward_hook", *unsaved_names(type(model))}  # every module has the first, from torch
    registered = {t.untyped_storage() for t in (*model.parameters(), *model.buffers()) if is_dense(t)}
    for name, module in modules.items():
        prefix = f"{name}." if name else ""
        buffers = _loose_buffers(module)
        plain = {key: value for key, value in vars(module).items() if isinstance(value, Tensor)}
        kept = {
            key: tensor
            for key, tensor in plain.items()
            if not (is_torchs(module) or prefix.startswith(secretive) or tensor.grad_fn)
            and not (is_dense(tensor) and tensor.untyped_storage() in registered)
            and key in names_in(type(module))
        }
        irregular = {key: t for key, t in buffers.items() if t is not None and not has_own_values(t)}
        tensors |= {prefix + key: tensor for key, tensor in (irregular | kept).items()}
        parts = (*buffers.items(), *module._modules.items())
        values: dict[str, Any] = {key: None for key, part in parts if part is None}
        skipped = unsaved | unsaved_names(type(module))
        for key, value in vars(module).items():
            if key.removeprefix("_") in skipped:
                continue
            if callable(value) and (description := description_of(value)):
                values[key] = description
            elif value is None and not is_torchs(module):
                values[key] = None
        if (buffers or kept) and len(kept) == len(plain):  # no number may describe a tensor that is left out
            values |= _numbers(module)
        if values:
            attributes[name] = values
    return attributes, _serialized(tensors)


def resize_buffers(model: nn.Module, saved: Structure, allow: Callable[[int], None]) -> set[str]:
    """Give the dense non-persistent buffers their saved shapes. Returns the names of the modules changed.

    `allow` is first called with the bytes that this takes, and raises if they are too many.
    """
    stored = {name: entry for name, entry in saved.tensors.items() if entry.saved_at is not None}
    modules, upgrades, wanted = dict(modules_of(model)) if stored else {}, Upgrades(model, saved), []
    for name, entry in stored.items():
        owner, _, key = name.rpartition(".")
        if (module := modules.get(owner)) is None:
            continue
        built = _loose_buffers(module).get(key)
        has_place = key in _loose_buffers(module) or not hasattr(module, key)
        if has_place and not _can_stay(built, entry.shape) and not upgrades.may_explain(name):
            wanted.append((owner, module, key, entry))
    allow(sum(entry.nbytes for *_, entry in wanted))
    for _, module, key, entry in wanted:
        device = _device(module._buffers.get(key), module, model)
        module._buffers[key] = torch.zeros(entry.shape or (), dtype=entry.dtype, device=device)
        module._non_persistent_buffers_set.add(key)
    return {owner for owner, *_ in wanted}


def set_tensors(
    model: nn.Module, saved: Structure, stored: State, resized: set[str], *, sets_none: bool
) -> list[tuple[nn.Module, str]]:
    """Give the model the tensors of `OTHER_TENSORS`, and if `sets_none`, None where it had None.

    A module in which a tensor changes its shape, here or in `resized`, also gets its saved numbers, since one
    may be the length of that cache. Returns the plain attributes for which the constructor made no tensor.
    """
    attributes, upgrades, added = saved.attributes or {}, Upgrades(model, saved), []
    copy_on = functools.cache(moved)  # two names for one tensor stay so
    wanted = defaultdict[str, dict[str, Tensor | None]](dict)
    for owner, values in attributes.items() if sets_none else ():
        wanted[owner] = {key: None for key, value in values.items() if value is None}
    for name, tensor in stored.items():
        owner, _, key = name.rpartition(".")
        if _is_storable(tensor):
            wanted[owner][key] = tensor
    modules = dict(modules_of(model)) if wanted or resized else {}
    for owner in (wanted.keys() | resized) & modules.keys():
        module, is_resized = modules[owner], owner in resized
        for key, tensor in wanted[owner].items():
            name = f"{owner}.{key}" if owner else key
            is_buffer = key in _loose_buffers(module) or (name in saved.tensors and not hasattr(module, key))
            table: dict[str, Any] = module._buffers if is_buffer else vars(module)
            built = table.get(key)
            if built is tensor or not (isinstance(built, Tensor) or _is_vacant(module, table, key)):
                continue
            if not _have_one_shape(built, tensor):
                if upgrades.may_explain(name):
                    continue
                is_resized = True
            elif _are_equal(built, tensor):
                continue  # the constructor may have given this very tensor to others
            table[key] = None if tensor is None else copy_on(tensor, _device(built, module, model))
            if is_buffer:
                module._non_persistent_buffers_set.add(key)
            elif built is None:
                added.append((module, key))
        if is_resized:
            _set_numbers(module, attributes.get(owner, {}))
    return added


def moved(tensor: Tensor, device: torch.device | str | int) -> Tensor:
    """A copy on a device. An expanded tensor stays expanded."""
    if not is_dense(tensor):
        return tensor.detach().to(device, copy=True)
    values = unexpanded(tensor.detach()).to(device, copy=True).expand(tensor.shape)
    return values.detach().requires_grad_(tensor.requires_grad)


def size_of_copies(stored: State) -> int:
    """About how many bytes the tensors take, if those that are expanded are later written out."""
    size = 0
    for tensor in set(filter(_is_storable, stored.values())):
        if tensor.layout is torch.strided:
            size += tensor.nbytes
        else:
            values = tensor._values() if tensor.is_sparse else tensor.values()
            size += values.numel() * (values.itemsize + 8 * tensor.ndim)
    return size


def _loose_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    return {key: t for key, t in module._buffers.items() if key in module._non_persistent_buffers_set}


def _can_stay(built: Tensor | None, shape: tuple[int, ...] | None) -> bool:
    """Whether a buffer can take dense values of this shape, or is one that must not be replaced."""
    if built is None:
        return False
    return built.shape == shape if is_dense(built) else type(built) is not Tensor  # a lazy or sharded one


def _numbers(module: nn.Module) -> dict[str, Any]:
    skipped = {"training", *unsaved_names(type(module))}
    return {
        key: value
        for key, value in vars(module).items()
        if type(value) in (bool, int, float) and key.removeprefix("_") not in skipped
    }


def _set_numbers(module: nn.Module, saved: Mapping[str, Any]) -> None:
    for key in [*_numbers(module), *(key for key, value in vars(module).items() if value is None)]:
        if type(saved.get(key)) in (bool, int, float):
            vars(module)[key] = saved[key]


def _is_storable(value: object) -> bool:
    return type(value) is Tensor and not (value.is_meta or value.is_nested)


def _serialized(tensors: Mapping[str, Tensor]) -> bytes:
    firsts: dict[object, Tensor] = {}

    @functools.cache
    def to_store(tensor: Tensor) -> Tensor:
        """A copy, since `torch.save` would write the whole of the data that a tensor is a view of."""
        copy = moved(tensor, "cpu")
        if not is_dense(copy):
            return copy
        digest = hashlib.sha256(memory_of(packed(unexpanded(copy)))).digest()
        first = firsts.setdefault((digest, copy.dtype, copy.shape, copy.stride()), copy)
        return first.detach().requires_grad_(tensor.requires_grad)  # every layer may have a copy of one mask

    state = {name: to_store(tensor) for name, tensor in tensors.items() if _is_storable(tensor)}
    file = io.BytesIO()
    if state:
        write_checkpoint(portable(state).state, file.write)
    return file.getvalue()


def _device(built: Tensor | None, module: nn.Module, model: nn.Module) -> torch.device:
    if built is None:
        built = next(module.parameters(), next(model.parameters(), None))
    return torch.get_default_device() if built is None or built.is_meta else built.device


def _is_vacant(module: nn.Module, table: Mapping[str, Any], key: str) -> bool:
    """Whether a tensor under this name would hide no method, layer or value."""
    if key in table:
        return table[key] is None
    is_registered = key in module._parameters or key in module._modules or key in module._buffers
    return not is_registered and getattr(type(module), key, None) is None


def _have_one_shape(built: Tensor | None, saved: Tensor | None) -> bool:
    return built is not None and saved is not None and built.shape == saved.shape


def _are_equal(built: Any, saved: Any) -> bool:
    return (
        is_dense(built)
        and is_dense(saved)
        and not built.is_meta
        and (built.dtype, built.stride(), built.requires_grad)
        == (saved.dtype, saved.stride(), saved.requires_grad)
        and torch.equal(unexpanded(built).cpu(), unexpanded(saved))
    )
