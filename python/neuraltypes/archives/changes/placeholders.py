"""Allocates the tensors that a constructor has left for later, so that the saved values can be loaded."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from neuraltypes.archives.portable_state import State
from neuraltypes.archives.tensor_memory import is_dense


def allocate_buffers(model: nn.Module, outline: State) -> None:
    """Replace each buffer that `load_state_dict` could not copy into: None, an empty one or a sparse one."""
    for module, name, saved in _saved_tensors(model, outline):
        if name not in module._buffers or isinstance(built := module._buffers[name], nn.UninitializedBuffer):
            continue
        device = (next(model.parameters(), torch.empty(0)) if built is None else built).device
        if saved.layout is not torch.strided and (built is None or built.shape in (saved.shape, (0,))):
            module._buffers[name] = saved.to(device, copy=True)
        elif _is_stored_in_full(saved) and (built is None or (saved.numel() and not built.numel())):
            module._buffers[name] = torch.zeros_like(saved, device=device)


def allocate_meta_tensors(model: nn.Module, outline: State) -> None:
    """Move to the default device each meta tensor that the archive has values for."""
    moved: dict[Tensor, Tensor] = {}
    for module, name, saved in _saved_tensors(model, outline):
        table = module._parameters if name in module._parameters else module._buffers
        built = table[name]
        if built is None or not (is_dense(built) and built.is_meta):
            continue
        if built.shape == saved.shape and _is_stored_in_full(saved):
            if built not in moved:
                values = torch.zeros_like(built, device=torch.get_default_device())
                is_parameter = isinstance(built, nn.Parameter)
                moved[built] = nn.Parameter(values, built.requires_grad) if is_parameter else values
            table[name] = moved[built]  # type: ignore[assignment]


def _is_stored_in_full(saved: Tensor) -> bool:
    """With an expanded tensor, a small archive could ask for any amount of memory."""
    return is_dense(saved) and saved.nbytes <= saved.untyped_storage().nbytes()


def _saved_tensors(model: nn.Module, outline: State) -> Iterator[tuple[nn.Module, str, Tensor]]:
    """The module, the name and the saved tensor of each parameter and persistent buffer in the archive."""
    for prefix, module in model.named_modules(remove_duplicate=False):
        for name, _ in (*module._parameters.items(), *module._buffers.items()):
            saved = outline.get(f"{prefix}.{name}" if prefix else name)
            if isinstance(saved, Tensor) and name not in module._non_persistent_buffers_set:
                yield module, name, saved
