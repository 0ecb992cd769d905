"""The plain forms and the notes of small tensors, and of NumPy's arrays, scalars and dtypes."""

import math
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from neuraltypes.configs.notes import LEAVES, Note
from neuraltypes.configs.values import MAX_CONFIG_BYTES, MAX_CONFIG_VALUES
from neuraltypes.models.errors import ConfigError

MAX_ELEMENTS = 16_384


def is_array(value: object) -> bool:
    numpy = sys.modules.get("numpy")
    kinds = (numpy.generic, numpy.ndarray, numpy.dtype) if numpy else ()
    return isinstance(value, (torch.Tensor, *kinds))


def is_scalar(note: Note) -> bool:
    """Whether the note is that of one of NumPy's scalars or dtypes."""
    return note["type"] in ("numpy", "numpy_dtype") and "shape" not in note


def flatten(value: Any) -> tuple[Any, Note]:
    return _flat_tensor(value) if isinstance(value, torch.Tensor) else _flat_numpy(value)


def _flat_tensor(tensor: torch.Tensor) -> tuple[Any, Note]:
    is_ordinary = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout is torch.strided
    if not is_ordinary or tensor.is_meta or tensor.is_quantized or tensor.is_nested:
        raise ConfigError("a config holds only dense tensors that have values")
    note = {
        "type": "parameter" if type(tensor) is nn.Parameter else "tensor",
        "dtype": LEAVES["dtype"].flatten(tensor.dtype),
        "shape": list(tensor.shape),
        "device": str(tensor.device),
        "requires_grad": tensor.requires_grad,
    }
    if isinstance(tensor, nn.Buffer):
        note["persistent"] = tensor.persistent
    return _items(tensor.detach(), tensor.is_complex()), note


def _flat_numpy(value: Any) -> tuple[Any, Note]:
    import numpy as np

    if type(value) is np.str_:
        return str(value), {"type": "numpy", "dtype": "str"}
    is_dtype, is_whole = isinstance(value, np.dtype), type(value) is np.ndarray
    dtype = value if is_dtype else value.dtype
    if not (is_dtype or is_whole or isinstance(value, np.generic)) or not _is_storable(dtype):
        raise ConfigError(f"a config cannot hold a {type(value).__name__} of this kind")
    name = dtype.name if dtype.isnative and dtype.kind != "U" else dtype.str
    if is_dtype:
        return name, {"type": "numpy_dtype"}
    note = {"type": "numpy", "dtype": name} | ({"shape": list(value.shape)} if is_whole else {})
    return _items(value, dtype.kind == "c"), note


def _is_storable(dtype: Any) -> bool:
    is_short = dtype.itemsize * MAX_ELEMENTS <= MAX_CONFIG_BYTES
    return dtype.kind in "biufcU" and dtype.char not in "gG" and is_short  # Python has no long double


def _items(array: Any, is_complex: bool) -> Any:
    if (count := math.prod(array.shape)) > MAX_ELEMENTS:
        raise ConfigError(f"it has {count:,} elements, and a config holds arrays of {MAX_ELEMENTS:,}")
    return [array.real.tolist(), array.imag.tolist()] if is_complex else array.tolist()


def _tensor(value: Any, note: Note) -> Any:
    if not isinstance(value, list | int | float):
        return value
    dtype, device = LEAVES["dtype"].rebuild(note["dtype"]), torch.device(note["device"])
    _check_size(value, dtype.itemsize)
    if dtype.is_complex:
        tensor = torch.complex(*torch.tensor(value, dtype=dtype.to_real(), device="cpu"))
    else:
        tensor = torch.tensor(value, dtype=dtype, device="cpu")
    tensor = tensor if tensor.numel() else tensor.reshape(note["shape"])
    tensor = tensor.to(device) if _is_present(device) else tensor
    if note["type"] == "parameter":
        return nn.Parameter(tensor, note["requires_grad"])
    tensor.requires_grad_(note["requires_grad"])
    return nn.Buffer(tensor, persistent=bool(note["persistent"])) if "persistent" in note else tensor


def _numpy(value: Any, note: Note) -> Any:
    import numpy as np

    if note["dtype"] == "str":
        return np.str_(value) if isinstance(value, str) else value
    dtype = _numpy_dtype(note["dtype"], note)
    if not isinstance(value, list | str if dtype.kind == "U" else list | int | float):
        return value
    _check_size(value, dtype.itemsize)
    if dtype.kind == "c":
        real, imaginary = np.array(value)
        array = np.array(real, dtype)
        array.imag = imaginary
    else:
        array = np.array(value, dtype)
    if dtype.kind not in "fc" and array.tolist() != value:  # it was edited: 2.5 is no int64
        return np.array(value) if "shape" in note else value
    if "shape" not in note:
        return array[()]
    return array if array.size else array.reshape(note["shape"])


def _numpy_dtype(value: Any, note: Note) -> Any:
    import numpy as np

    if isinstance(value, str) and not _is_storable(np.dtype(value)):
        raise ValueError("only NumPy's numbers and short strings are stored")
    return np.dtype(value) if isinstance(value, str) else value


REBUILDERS: dict[str, Callable[[Any, Note], Any]] = {
    "tensor": _tensor,
    "parameter": _tensor,
    "numpy": _numpy,
    "numpy_dtype": _numpy_dtype,
}


def _check_size(value: object, itemsize: int) -> None:
    """An array is allocated from the lengths of its first rows, before the others are looked at."""
    count = 1
    while isinstance(value, list) and value:
        count, value = count * len(value), value[0]
    if count > MAX_CONFIG_VALUES or count * itemsize > MAX_CONFIG_BYTES:
        raise ValueError("it is too large, or its rows differ in length")


def _is_present(device: torch.device) -> bool:
    if device.type == "cpu":
        return False
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    is_same_kind = accelerator is not None and accelerator.type == device.type
    return is_same_kind and (device.index or 0) < torch.accelerator.device_count()
