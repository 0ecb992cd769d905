"""Adds and removes a torch function mode at any point of a program, whatever `with` blocks are open.

When such a block ends it pops whichever mode is on top, so a mode that is to outlive it must lie below.
Only `set_default_device` puts its mode at the very bottom, and later asserts that it is still there.
"""

from torch._C import _len_torch_function_stack, _pop_torch_function_stack, _push_on_torch_function_stack
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext


def _pop_all() -> list[object]:
    return [_pop_torch_function_stack() for _ in range(_len_torch_function_stack())][::-1]


def insert_mode(mode: TorchFunctionMode) -> None:
    """Put `mode` below all other modes of this thread, but above that of `set_default_device`."""
    modes = _pop_all()
    # `with torch.device(...)` pushes a `DeviceContext` like any other mode, and never enters it.
    is_default = bool(modes) and isinstance(modes[0], DeviceContext) and hasattr(modes[0], "old_device")
    modes.insert(int(is_default), mode)
    for each in modes:
        _push_on_torch_function_stack(each)


def remove_mode(mode: TorchFunctionMode) -> bool:
    """Remove `mode` from wherever it is, and tell whether it was there. torch pops it while it runs."""
    modes = _pop_all()
    for each in modes:
        if each is not mode:
            _push_on_torch_function_stack(each)
    return any(each is mode for each in modes)
