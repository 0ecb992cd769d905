"""Finds the batch axis of a call's tensors, and changes its size."""

import torch
from torch import Tensor

from neuraltypes.graph.arguments import Arguments, Path, map_tensors
from neuraltypes.graph.axes import batch_dim, dims_by_axis, is_batch
from neuraltypes.graph.declared import Subject


def batch_axes(subject: Subject, arguments: Arguments) -> list[tuple[Path, Tensor, int]]:
    """Return each tensor that is declared with a batch axis, with its path and that axis."""
    declared = [
        (path, tensor, dims_by_axis(leaf.type.dims, tensor.ndim))
        for path, tensor, leaf in subject.leaves_of(arguments)
        if leaf and leaf.type.dims
    ]
    batch = batch_dim([dims for _, _, dims in declared])
    found = []
    for path, tensor, dims in declared:
        in_list = any(isinstance(step, int) for step in path)
        axes = [at for at, dim in enumerate(dims) if is_batch(dim, batch, leading=at == 0 and not in_list)]
        found += [(path, tensor, axis) for axis in axes[:1]]
    return found


def with_batch_size(subject: Subject, arguments: Arguments, size: int) -> Arguments:
    """Return `arguments` with their rows cut or repeated to `size`."""
    axes = {id(tensor): axis for _, tensor, axis in batch_axes(subject, arguments)}

    def resized(_: Path, tensor: Tensor) -> Tensor:
        axis = axes.get(id(tensor))
        if axis is None or tensor.shape[axis] in (0, size):
            return tensor
        return tensor.index_select(axis, torch.arange(size, device=tensor.device) % tensor.shape[axis])

    return Arguments(*map_tensors(resized, tuple(arguments)))
