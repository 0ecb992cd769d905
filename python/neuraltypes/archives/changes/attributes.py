"""The state of a model that is neither in its state dict nor a setting of one of torch's layers.

That is its non-persistent buffers, its plain tensor attributes, and the functions that its attributes hold.
"""

import functools
import hashlib
import io
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from neuraltypes.archives.changes.attribute_uses import Uses
from neuraltypes.archives.changes.function_attributes import description_of
from neuraltypes.archives.changes.replacements import Upgrades
from neuraltypes.archives.checkpoint import write_checkpoint
from neuraltypes.archives.layer_settings import is_torchs
from neuraltypes.archives.portable_state import State, portable
from neuraltypes.archives.structure import Attributes, Structure, TensorEntry, has_own_values, modules_of
from neuraltypes.archives.tensor_memory import is_dense, memory_of, packed, unexpanded
from neuraltypes.configs.constructors import unsaved_names

_NUMBERS = bool, int, float


def record(model: nn.Module) -> tuple[Attributes, bytes]:
    """The attributes for the manifest, and the member `OTHER_TENSORS`, which is empty if there are none."""
    modules, attributes, tensors = dict(modules_of(model)), {}, dict[str, Tensor]()
    rules = _Rules(modules)
    unsaved = {"is_full_backward_hook", *unsaved_names(type(model))}  # every module has the first, from torch
    registered = {t.untyped_storage() for t in (*model.parameters(), *model.buffers()) if is_dense(t)}
    for name, module in modules.items():
        prefix = f"{name}." if name else ""
        buffers = _loose_buffers(module)
        plain = {key: value for key, value in vars(module).items() if isinstance(value, Tensor)}
        kept = {
            key: tensor
            for key, tensor in plain.items()
            if rules.keeps_tensor(name, key)
            and not tensor.grad_fn
            and not (is_dense(tensor) and tensor.untyped_storage() in registered)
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
        # If a tensor is left out, so are the numbers, since one could be its length.
        if (buffers or kept) and len(kept) == len(plain) and not rules.may_hold_secrets(name):
            values |= _numbers(module)
        if values:
            attributes[name] = values
    return attributes, _serialized(tensors)


def restore(
    model: nn.Module, saved: Structure, stored: State, allow: Callable[[int], None], *, sets_none: bool
) -> list[tuple[nn.Module, str]]:
    """Give the model the tensors in `stored`, and its dense non-persistent buffers their saved shapes.

    If `sets_none`, it also gets None where it had None. `allow` is first called with the bytes that all this
    takes, and raises if they are too many. Returns the plain attributes that held no tensor before.
    """
    attributes, modules = saved.attributes or {}, dict(modules_of(model))
    rules, upgrades = _Rules(modules), Upgrades(model, saved)

    def may_reshape(change: _Change) -> bool:
        """A cache keeps its shape unless the attributes that describe it come back too."""
        is_stuck = (
            isinstance(change.built, Tensor)
            and rules.uses(type(change.module)).may_affect_forward(change.key)
            and rules.lacks_state(change.owner, attributes.get(change.owner, {}))
        )
        return not is_stuck and not upgrades.may_explain(f"{change.owner}.{change.key}".lstrip("."))

    wanted = {name: tensor for name, tensor in stored.items() if _is_storable(tensor)}
    nones = [f"{o}.{k}".lstrip(".") for o, table in attributes.items() for k in table if table[k] is None]
    found = [
        *_resized_buffers(modules, saved),
        *_replaced_tensors(rules, modules, saved, dict.fromkeys(nones if sets_none else ()) | wanted),
    ]
    changes = [change for change in found if not change.reshapes or may_reshape(change)]
    allow(sum(nbytes for _, nbytes in {(id(change.saved), change.nbytes) for change in changes}))

    copy_on = functools.cache(moved)  # two names for one tensor stay so
    for _, module, key, is_buffer, built, value in changes:
        device = _device(built, module, model)
        if isinstance(value, TensorEntry):  # `fill_buffers` gives it its values
            tensor: Tensor | None = torch.zeros(value.shape or (), dtype=value.dtype, device=device)
        else:
            tensor = None if value is None else copy_on(value, device)
        (module._buffers if is_buffer else vars(module))[key] = tensor
        if is_buffer:
            module._non_persistent_buffers_set.add(key)
    # A number may be the length or the offset of a cache that has just been replaced.
    caches = (c for c in changes if c.reshapes or c.key in rules.uses(type(c.module)).assigned_by_forward)
    for owner in {change.owner for change in caches}:
        rules.set_numbers(owner, attributes.get(owner, {}))
    return [(c.module, c.key) for c in changes if not c.is_buffer and not isinstance(c.built, Tensor)]


def moved(tensor: Tensor, device: torch.device | str | int) -> Tensor:
    """A copy on a device. An expanded tensor stays expanded."""
    if not is_dense(tensor):
        return tensor.detach().to(device, copy=True)
    values = unexpanded(tensor.detach()).to(device, copy=True).expand(tensor.shape)
    return values.detach().requires_grad_(tensor.requires_grad)


class _Rules:
    """Which attributes an archive may hold. A restore asks too, so that an archive can set no others."""

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        self._modules = modules
        self.uses: Callable[[type], Uses] = functools.cache(Uses)

    def may_hold_secrets(self, owner: str) -> bool:
        """Whether this module, or one that contains it, has `unsaved_arguments`."""
        return any(map(unsaved_names, self._classes_down_to(owner)))

    def keeps_tensor(self, owner: str, key: str) -> bool:
        if is_torchs(self._modules[owner]) or self.may_hold_secrets(owner):
            return False
        *enclosing, own = map(self.uses, self._classes_down_to(owner))
        return own.is_model_tensor(key, enclosing)

    def lacks_state(self, owner: str, saved: Mapping[str, Any]) -> bool:
        """Whether the module keeps something between calls, such as a tuple of sizes, that was not saved."""
        module = self._modules[owner]
        uses = self.uses(type(module))
        carried = uses.assigned_by_forward & uses.read_by_forward
        return any(
            not isinstance(vars(module).get(key), Tensor | None) and saved.get(key) is None
            for key in carried | (uses.assigned_after_init & _numbers(module).keys())
        )

    def set_numbers(self, owner: str, saved: Mapping[str, Any]) -> None:
        module = self._modules[owner]
        if self.may_hold_secrets(owner) or self.lacks_state(owner, saved):
            return
        for key, built in vars(module).items():
            # A flag that only `__init__` sets describes no cache, so an archive has no reason to change it.
            may_set = (
                built is None
                or type(built) in (int, float)
                or (type(built) is bool and key in self.uses(type(module)).assigned_after_init)
            )
            if may_set and type(saved.get(key)) in _NUMBERS:
                vars(module)[key] = saved[key]

    def _classes_down_to(self, owner: str) -> list[type]:
        steps = owner.split(".") if owner else []
        return [type(self._modules.get(".".join(steps[:count]))) for count in range(len(steps) + 1)]


class _Change(NamedTuple):
    """An attribute in which the constructor has put something other than what was saved."""

    owner: str
    module: nn.Module
    key: str
    is_buffer: bool
    built: object
    saved: Tensor | TensorEntry | None

    @property
    def reshapes(self) -> bool:
        return (
            self.saved is None or not isinstance(self.built, Tensor) or self.built.shape != self.saved.shape
        )

    @property
    def nbytes(self) -> int:
        """About what it takes. An expanded tensor of a new shape counts in full, since `to` writes it out."""
        if not isinstance(tensor := self.saved, Tensor):
            return tensor.nbytes if tensor else 0
        if tensor.layout is torch.strided:
            return (tensor if self.reshapes else unexpanded(tensor)).nbytes
        values = tensor._values() if tensor.is_sparse else tensor.values()
        return values.numel() * (values.itemsize + 8 * tensor.ndim)


def _resized_buffers(modules: Mapping[str, nn.Module], saved: Structure) -> Iterator[_Change]:
    for name, entry in saved.tensors.items():
        owner, _, key = name.rpartition(".")
        if entry.saved_at is not None and (module := modules.get(owner)) is not None:
            built = _loose_buffers(module).get(key)
            has_place = key in _loose_buffers(module) or not hasattr(module, key)
            if has_place and not _can_stay(built, entry.shape):
                yield _Change(owner, module, key, True, built, entry)


def _replaced_tensors(
    rules: _Rules, modules: Mapping[str, nn.Module], saved: Structure, wanted: Mapping[str, Tensor | None]
) -> Iterator[_Change]:
    for name, tensor in wanted.items():
        owner, _, key = name.rpartition(".")
        if (module := modules.get(owner)) is None:
            continue
        is_buffer = key in _loose_buffers(module) or (name in saved.tensors and not hasattr(module, key))
        built = (module._buffers if is_buffer else vars(module)).get(key)
        # An equal tensor stays, since the constructor may have given that very one to others.
        if (tensor is None and not isinstance(built, Tensor)) or _are_equal(built, tensor):
            continue
        if is_buffer or (_can_take_tensor(module, key) and rules.keeps_tensor(owner, key)):
            yield _Change(owner, module, key, is_buffer, built, tensor)


def _loose_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    return {key: t for key, t in module._buffers.items() if key in module._non_persistent_buffers_set}


def _can_stay(built: Tensor | None, shape: tuple[int, ...] | None) -> bool:
    """Whether a buffer can take dense values of this shape, or is one that must not be replaced."""
    if built is None:
        return False
    return built.shape == shape if is_dense(built) else type(built) is not Tensor  # a lazy or sharded one


def _numbers(module: nn.Module) -> dict[str, Any]:
    return {
        key: value for key, value in vars(module).items() if type(value) in _NUMBERS and key != "training"
    }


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


def _device(built: object, module: nn.Module, model: nn.Module) -> torch.device:
    if not isinstance(built, Tensor):
        built = next(module.parameters(), next(model.parameters(), None))
    return torch.get_default_device() if built is None or built.is_meta else built.device


def _can_take_tensor(module: nn.Module, key: str) -> bool:
    """Whether a tensor under this name would hide no method, layer or setting."""
    if key in vars(
        module
    ):  # transformers starts the length of a rotary cache as an int, and then uses a tensor
        return isinstance(value := vars(module)[key], Tensor | None) or type(value) in (int, float)
    is_registered = key in module._parameters or key in module._modules or key in module._buffers
    return not is_registered and getattr(type(module), key, None) is None


def _are_equal(built: Any, saved: Any) -> bool:
    return (
        is_dense(built)
        and is_dense(saved)
        and not built.is_meta
        and (built.shape, built.dtype, built.stride(), built.requires_grad)
        == (saved.shape, saved.dtype, saved.stride(), saved.requires_grad)
        and torch.equal(unexpanded(built).cpu(), unexpanded(saved))
    )
