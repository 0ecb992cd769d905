"""Loads an archive's weights into a model, through `load_state_dict` but without a second copy of them.

Where only torch's own loading code would see a tensor, its bytes are read straight into the model, and the
state dict is given the model's own tensor, which torch then copies onto itself at no cost. Every other tensor
is read into memory first. So no code sees a tensor that lacks its values.
"""

import enum
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from neuraltypes.archives import merging, structure
from neuraltypes.archives.archive import Archive
from neuraltypes.archives.changes import attributes, order
from neuraltypes.archives.changes.function_attributes import set_functions
from neuraltypes.archives.changes.placeholders import allocate_buffers, allocate_meta_tensors
from neuraltypes.archives.changes.replacements import replaced_layers
from neuraltypes.archives.checkpoint import CheckpointReader
from neuraltypes.archives.formats import open_weights
from neuraltypes.archives.layout import BUFFERS, OTHER_TENSORS
from neuraltypes.archives.portable_state import State, metadata_of, with_metadata, with_numpy
from neuraltypes.archives.structure import COMPILED, Structure
from neuraltypes.archives.tensor_memory import is_dense, memory_of, packed, unexpanded, view_of
from neuraltypes.archives.weights import WeightsReader
from neuraltypes.configs.budget import BYTES_PER_STORED_BYTE, SPARE_BYTES
from neuraltypes.configs.constructors import class_of
from neuraltypes.configs.trust import IN_FORCE, Trust, name_of
from neuraltypes.models.errors import ArchiveError, WeightsMismatchError
from neuraltypes.types.exceptions import NeuralTypeWarning

_PACKAGE = str(Path(__file__).parents[1])
_SIZE_MISMATCH = re.compile(r"^\tsize mismatch for (.+?): copying a param", re.MULTILINE)
_RESTORE_HINT = (
    "If the model was changed after it was built (a new head, pruning, LoRA), build it, change it in the "
    "same way, and call its load_weights(path). strict=False loads only what fits"
)
_LOAD_HINT = "strict=False loads only what fits"


class LoadResult(NamedTuple):
    """What `load_weights` has left alone. All three lists are empty after a strict load."""

    missing_keys: list[str]
    """In the model, but not in the archive."""
    unexpected_keys: list[str]
    """In the archive, but not in the model."""
    skipped_keys: list[str]
    """In both, but with another shape, or with two values for what is one tensor in the model."""


class Hooks(NamedTuple):
    """A connector's `modify_state_dict` and `load_instance_with_state_dict`."""

    modify: Callable[[State], State]
    load: Callable[[nn.Module, State, bool], Any]
    are_stock: bool
    """Whether neither is overridden, so that neither reads a tensor's values."""


class Build(enum.Enum):
    """How a restore has called the constructor."""

    AS_SAVED = enum.auto()
    COMPLETED = enum.auto()
    """With the arguments that the archive lacks. They may bring other layers than the saved ones."""
    CHANGED = enum.auto()
    """With other arguments, or for another class. The non-persistent buffers may follow from those."""


class Loader:
    """Loads one archive into one model."""

    def __init__(self, archive: Archive, reader: WeightsReader, outline: State) -> None:
        self._archive, self._reader, self._state = archive, reader, outline
        self.sizes = {"tensors": len(outline), "nbytes": reader.size}
        self._saved = archive.manifest.structure if archive.manifest else None
        self._added: list[tuple[nn.Module, str]] = []
        """The plain tensor attributes that no constructor has chosen a device for."""

    def keep_choices(self, model: nn.Module, build_as_saved: Callable[[], nn.Module | None]) -> None:
        """Have `restore` leave the dtypes, flags, ties and modes that a `CHANGED` build has asked for."""
        if self._saved is None:
            return
        built = structure.structure_of(model)
        if merging.disagree(self._saved, built) and (base := build_as_saved()) is not None:
            self._saved = merging.merged(self._saved, structure.structure_of(base), built)

    def restore(self, model: nn.Module, hooks: Hooks, build: Build, *, strict: bool) -> None:
        """Make a newly built model the one that was saved."""
        saved = self._saved
        if saved is not None and build is not Build.CHANGED:
            order.move_layers(model, saved)
        outline = _renamed(self._state, model)
        if build is not Build.CHANGED:
            allocate_buffers(model, outline)
        allocate_meta_tensors(model, outline)
        del outline  # it would keep memory alive that loading frees
        if saved is None:
            self._load(model, self._state_for(model), hooks, strict, _RESTORE_HINT)
            return
        structure.share_modules(model, saved)
        trust = IN_FORCE.get() or Trust.of(self._archive.source, class_of(model), ())
        if build is Build.AS_SAVED:
            self._restore_layers(model, saved, trust, strict=strict)
        structure.convert_modules(model, saved)
        if build is not Build.CHANGED:
            self._restore_attributes(model, saved, trust, build)
            order.sort_keys(model, saved)
        structure.lay_out_tensors(model, saved)
        # Some layers change their weights when their mode changes, as LoRA's do, so the modes come first.
        structure.set_modes(model, saved)
        if build is not Build.CHANGED and BUFFERS in self._archive.members:
            structure.fill_buffers(model, saved, self._buffers(saved))
        state, conflicts = self._state_for(model), {}
        if hooks.are_stock and (build is Build.CHANGED or self._archive.is_directory):
            conflicts = self._tie_conflicts(_plain_targets(model), state)
        if strict and conflicts:
            raise self._mismatch(conflicts.values(), _LOAD_HINT)
        self._load(model, state, hooks, strict, _RESTORE_HINT, conflicts)
        structure.set_modes(model, saved)  # others compute a cache from their weights
        structure.set_flags(model, saved)

    def move(self, model: nn.Module, device: torch.device | str | int) -> None:
        """Do `model.to(device)`, which by itself would separate views of one storage."""
        model.to(device)
        moved = cache(attributes.moved)  # two names for one tensor stay so
        for module, key in self._added:
            if isinstance(tensor := vars(module).get(key), Tensor):
                vars(module)[key] = moved(tensor, device)
        if self._saved is not None:
            structure.lay_out_tensors(model, self._saved, only_shared=True)
            structure.set_flags(model, self._saved)

    def load_weights(self, model: nn.Module, hooks: Hooks, *, strict: bool) -> LoadResult:
        """Change only the values of a model that is in use, and none if the archive is damaged."""
        self._reader.check()
        state = self._state_for(model)
        targets = _plain_targets(model) if hooks.are_stock else {}
        conflicts = self._tie_conflicts(targets, state)
        if strict and (problems := [*conflicts.values(), *_misfits(model, targets, state)]):
            raise self._mismatch(problems, _LOAD_HINT)
        return self._load(model, state, hooks, strict, _LOAD_HINT, conflicts)

    def _restore_layers(self, model: nn.Module, saved: Structure, trust: Trust, *, strict: bool) -> None:
        """Give the layers their saved functions and settings, and report those that are other layers."""
        differences = [*replaced_layers(model, saved), *set_functions(model, saved, trust)]
        if strict and (certain := [each.text for each in differences if each.is_certain]):
            raise self._mismatch(certain, _RESTORE_HINT)
        self._warn(each.text for each in differences)
        structure.set_settings(model, saved)

    def _restore_attributes(self, model: nn.Module, saved: Structure, trust: Trust, build: Build) -> None:
        if saved.attributes is None:
            return  # a cache must not come back without the attribute that holds its length
        stored: State = {}
        if OTHER_TENSORS in self._archive.members:
            member = self._archive.member(OTHER_TENSORS)
            reader = CheckpointReader(self._archive.source, OTHER_TENSORS, member)
            stored = reader.outline()
            for storage in list(reader.unread):
                reader.fill(storage)
        allow = partial(self._allow, class_of(model), trust)
        sets_none = build is Build.AS_SAVED  # an argument that the archive lacks may be a tensor
        self._added = attributes.restore(model, saved, stored, allow, sets_none=sets_none)

    def _allow(self, cls: type, trust: Trust, nbytes: int) -> None:
        """Equal tensors are stored once, so a small archive could ask for many copies of one."""
        held = sum(member.size for member in self._archive.members.values())
        if nbytes > SPARE_BYTES + BYTES_PER_STORED_BYTE * held and not trust.lists(cls):
            request = f"make {nbytes:,} bytes of tensors, though it holds only {held:,}"
            raise trust.refusal(request, name_of(cls))

    def _state_for(self, model: nn.Module) -> State:
        """The outline, with the keys that this model would have saved."""
        state = _renamed(self._state, model)
        own = model.state_dict(keep_vars=True) if self._reader.omits_ties else {}
        present = {view_of(t): state[key] for key, t in own.items() if key in state and is_dense(t)}
        for key, tensor in own.items():
            if key not in state and is_dense(tensor) and view_of(tensor) in present:
                state[key] = present[view_of(tensor)]
        saved = self._saved.tensors if self._saved else {}
        for key, tensor in _tensors(model):
            if nn.parameter.is_lazy(tensor) and key in saved and saved[key].shape is None:
                state.setdefault(key, tensor)  # it had not been run when it was saved
        return state

    def _load(
        self,
        model: nn.Module,
        state: State,
        hooks: Hooks,
        strict: bool,
        hint: str,
        conflicts: Mapping[str, str] = {},
    ) -> LoadResult:
        skipped = dict(conflicts)
        targets = _plain_targets(model) if hooks.are_stock else {}
        for key, target in targets.items():
            if not strict and _has_other_shape(state.get(key), target):
                skipped[key] = _shapes(key, state[key], target)
        for key in skipped:
            del state[key]
        self._read(state, targets)
        state = _sharded_like(model, hooks.modify(state))
        while True:
            try:
                result = hooks.load(model, state, strict)
                break
            except RuntimeError as error:
                if not str(error).startswith("Error(s) in loading state_dict"):
                    raise
                # A module with its own loading code may resize itself, so only trying shows what fits it.
                misfits = (
                    [] if strict else [key for key in _SIZE_MISMATCH.findall(str(error)) if key in state]
                )
                if not misfits:
                    raise self._mismatch(str(error).split("\n\t")[1:], hint) from None
                skipped |= {key: f"{key} has another shape in the archive" for key in misfits}
                state = with_metadata(
                    (item for item in state.items() if item[0] not in skipped), metadata_of(state)
                )
        self._warn(skipped.values())
        missing = [key for key in getattr(result, "missing_keys", ()) if key not in skipped]
        return LoadResult(missing, list(getattr(result, "unexpected_keys", ())), list(skipped))

    def _read(self, state: State, targets: Mapping[str, Tensor]) -> None:
        """Give every entry of `state` its values: those of `targets` in the model, and the rest in memory."""
        self._read_in_place(state, targets)
        self._state.clear()  # which frees the storages whose bytes went into the model
        for storage in list(self._reader.unread):
            self._reader.fill(storage)
        for key, dtypes in (self._archive.manifest.numpy_leaves if self._archive.manifest else {}).items():
            if key in state:
                state[key] = with_numpy(state[key], dtypes)

    def _read_in_place(self, state: State, targets: Mapping[str, Tensor]) -> None:
        done: dict[object, object] = {}
        for key, target in targets.items():
            if is_dense(state.get(key)) and state[key].shape == target.shape:
                if done.get(view_of(target)) != view_of(state[key]):
                    done[view_of(target)] = view_of(state[key])
                    # torch refuses to write to an expanded tensor, but each value can be written once.
                    self._reader.copy(
                        unexpanded(target.detach()), unexpanded(state[key].detach(), like=target)
                    )
                state[key] = target

    def _tie_conflicts(self, targets: Mapping[str, Tensor], state: State) -> dict[str, str]:
        """The keys whose values would overwrite the different values of a key that they are tied to."""
        first_keys: dict[object, str] = {}
        conflicts = {}
        for key, target in targets.items():
            if is_dense(state.get(key)) and state[key].shape == target.shape:
                first = first_keys.setdefault(view_of(target), key)
                if not self._are_equal(state[first], state[key]):
                    conflicts[key] = (
                        f"{key} and {first} are one tensor in the model, but differ in the archive"
                    )
        return conflicts

    def _are_equal(self, one: Tensor, other: Tensor) -> bool:
        if view_of(one) == view_of(other):
            return True
        self._reader.fill(one.untyped_storage())
        self._reader.fill(other.untyped_storage())
        return bytes(memory_of(packed(one))) == bytes(memory_of(packed(other)))

    def _buffers(self, saved: Structure) -> bytes:
        data = self._archive.read(BUFFERS)
        if any(e.saved_at is not None and e.saved_at + e.nbytes > len(data) for e in saved.tensors.values()):
            raise ArchiveError(f"{self._archive.source}: {BUFFERS} is cut short")
        return data

    def _mismatch(self, problems: Iterable[str], hint: str) -> WeightsMismatchError:
        lines = "".join(f"\n  {problem.strip()}" for problem in problems)
        return WeightsMismatchError(f"{self._archive.source} does not fit the model:{lines}\n{hint}")

    def _warn(self, problems: Iterable[str]) -> None:
        if lines := "".join(f"\n  {problem}" for problem in problems):
            message = f"Skipped what does not fit the model in {self._archive.source}:{lines}"
            warnings.warn(message, NeuralTypeWarning, skip_file_prefixes=(_PACKAGE,))


@contextmanager
def loading(archive: Archive) -> Iterator[Loader]:
    """Build and load the model inside this block. It raises at the end if a checksum was wrong."""
    reader = open_weights(archive)
    loader = Loader(archive, reader, reader.outline())
    with reader.reading():
        yield loader


def _tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The parameters and the persistent buffers, in the order in which torch loads them."""
    for name, module in model.named_modules(remove_duplicate=False):
        for key, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None and key not in module._non_persistent_buffers_set:
                yield f"{name}.{key}" if name else key, tensor


def _custom_prefixes(model: nn.Module) -> tuple[str, ...]:
    """The prefixes of the keys that other code than torch's will see: a module gets those under its name."""
    if not _is_torchs(model.load_state_dict) or torch.__future__.get_swap_module_params_on_conversion():
        return ("",)
    return tuple(
        f"{name}." if name else ""
        for name, module in model.named_modules(remove_duplicate=False)
        if module._load_state_dict_pre_hooks
        or module._load_state_dict_post_hooks
        or not (_is_torchs(module._load_from_state_dict) and _is_torchs(module.set_extra_state))
    )


def _plain_targets(model: nn.Module) -> dict[str, Tensor]:
    """The model's tensors to which `load_state_dict` would do nothing but copy, by key."""
    custom = _custom_prefixes(model)
    dense = {key: t for key, t in _tensors(model) if is_dense(t) and not t.is_meta}
    exposed = {
        tensor.untyped_storage()
        for key, tensor in dense.items()
        if key.startswith(custom) or type(tensor) not in (Tensor, nn.Parameter)
    }
    return {key: tensor for key, tensor in dense.items() if tensor.untyped_storage() not in exposed}


def _is_torchs(method: object) -> bool:
    return str(getattr(method, "__module__", None)).startswith("torch.nn.modules.")


def _misfits(model: nn.Module, targets: Mapping[str, Tensor], state: State) -> list[str]:
    """What `load_state_dict` is sure to reject, but only after it has loaded the rest."""
    if not targets:
        return []
    custom, own = _custom_prefixes(model), dict(_tensors(model))
    return [
        *(_shapes(key, state[key], t) for key, t in targets.items() if _has_other_shape(state.get(key), t)),
        # Old archives lack some of torch's buffers, and torch fills those in.
        *(
            f"{key} is missing from the archive"
            for key, t in targets.items()
            if key not in state and isinstance(t, nn.Parameter)
        ),
        *(f"{key} is not in the model" for key in state if key not in own and not key.startswith(custom)),
    ]


def _has_other_shape(source: object, target: Tensor) -> bool:
    """torch accepts a vector of one value for a scalar, as very old checkpoints have them."""
    return isinstance(source, Tensor) and source.shape not in (target.shape, target.shape or (1,))


def _shapes(key: str, source: Tensor, target: Tensor) -> str:
    return f"{key} has the shape {list(source.shape)} in the archive, but {list(target.shape)} in the model"


def _sharded_like(model: nn.Module, state: State) -> State:
    """Where the model is sharded, each rank cuts its own shard from the whole tensor."""
    for key, target in _tensors(model):
        if hasattr(target, "device_mesh") and is_dense(state.get(key)) and state[key].shape == target.shape:
            from torch.distributed.tensor import distribute_tensor

            layout = target.device_mesh, target.placements  # type: ignore[attr-defined]
            state[key] = distribute_tensor(state[key], *layout, src_data_rank=None).to(target.device)
    return state


def _renamed(state: State, model: nn.Module) -> State:
    """`torch.compile` adds a step to the keys of a part. It may have been applied on one side only."""

    def renamed(key: str) -> str:
        module: nn.Module | None = model
        steps = []
        for step in key.split("."):
            if step != COMPILED:
                while module is not None and COMPILED in module._modules:
                    steps.append(COMPILED)
                    module = module._modules[COMPILED]
                steps.append(step)
                module = module._modules[step] if module is not None and step in module._modules else None
        return ".".join(steps)

    versions = metadata_of(state)
    if versions is not None:
        versions = {renamed(f"{name}._".lstrip("."))[:-2]: version for name, version in versions.items()}
    return with_metadata(((renamed(key), value) for key, value in state.items()), versions)
