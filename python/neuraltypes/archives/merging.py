"""Combines a saved structure with what other arguments, or a subclass, have asked for.

Say that an encoder was saved frozen, and the restore has built it trainable. Either it was frozen after it
was built, and should be frozen again, or the user has passed `freeze=False`, and it should not. Only the
model that the stored arguments build tells which. So this is a three-way merge, with that model as the base.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from neuraltypes.archives.structure import ModuleEntry, Structure, TensorEntry


def disagree(saved: Structure, built: Structure) -> bool:
    """Whether imposing `saved` would change a dtype, a flag or a tie."""
    names = saved.tensors.keys() & built.tensors.keys()
    saved_ties, built_ties = (_ties({n: each.tensors[n].tensor for n in names}) for each in (saved, built))
    return saved_ties != built_ties or any(
        (saved.tensors[name].dtype, saved.tensors[name].requires_grad)
        != (built.tensors[name].dtype, built.tensors[name].requires_grad)
        for name in names
    )


def merged(saved: Structure, base: Structure, built: Structure) -> Structure:
    """`saved`, with whatever makes `built` differ from `base`."""
    return replace(
        saved,
        tensors=_tensors(saved.tensors, base.tensors, built.tensors),
        modules=_modules(saved.modules, base.modules, built.modules),
    )


def _tensors(
    saved: Mapping[str, TensorEntry], base: Mapping[str, TensorEntry], built: Mapping[str, TensorEntry]
) -> dict[str, TensorEntry]:
    entries, names = dict(saved), saved.keys() & base.keys() & built.keys()
    base_ties, built_ties = (_ties({name: each[name].tensor for name in names}) for each in (base, built))
    for name in names:
        entry, old, new = saved[name], base[name], built[name]
        if new.requires_grad != old.requires_grad:
            entry = replace(entry, requires_grad=new.requires_grad)
        if new.dtype != old.dtype:
            entry = replace(entry, dtype=new.dtype, storage=None)
        if built_ties[name] != base_ties[name]:
            entry = replace(entry, tensor=len(saved) + new.tensor, storage=None)
        entries[name] = entry
    return entries


def _modules(
    saved: Mapping[str, ModuleEntry], base: Mapping[str, ModuleEntry], built: Mapping[str, ModuleEntry]
) -> dict[str, ModuleEntry]:
    entries, names = dict(saved), saved.keys() & base.keys() & built.keys()
    base_ties, built_ties = (_ties({name: each[name].module for name in names}) for each in (base, built))
    for name in names:
        entry, old, new = saved[name], base[name], built[name]
        if new.training != old.training:
            entry = replace(entry, training=new.training)
        if new.trainable_before_freeze != old.trainable_before_freeze:
            entry = replace(entry, trainable_before_freeze=new.trainable_before_freeze)
        if built_ties[name] != base_ties[name]:
            entry = replace(entry, module=len(saved) + new.module)
        entries[name] = entry
    return entries


def _ties(numbers: Mapping[str, int]) -> dict[str, set[str]]:
    """For each name, all the names that have its number."""
    groups = defaultdict[int, set[str]](set)
    for name, number in numbers.items():
        groups[number].add(name)
    return {name: groups[number] for name, number in numbers.items()}
