"""Finds the fast way for the C++ walk to read a tensor, and proves it on probe tensors.

torch's stable C shim gives a tensor's rank, sizes and dtype for a twentieth of what `.shape` costs. It
takes the address of a word that holds the `TensorImpl*`, and the Python object has such a word. Nothing
here is assumed: each offset is found by comparing with what torch reports, and each read stays inside an
object whose size is known. If a step fails, the walk uses the public getters.
"""

import ctypes
from pathlib import Path
from typing import Any

import torch

from neuraltypes import extension

_WORD = ctypes.sizeof(ctypes.c_void_p)
_FUNCTIONS = (
    *("get_dim", "get_sizes", "get_strides", "get_dtype", "get_device_type"),
    *("get_data_ptr", "get_storage_offset", "get_storage_size"),
)
_DTYPES = (
    *("bool", "uint8", "int8", "int16", "int32", "int64"),
    *("bfloat16", "float16", "float32", "float64", "complex64", "complex128"),
)
# torch::autograd::impl::version_counter(const at::Tensor&), which returns the address of a field.
_VERSION_COUNTER = "_ZN5torch8autograd4impl15version_counterERKN2at6TensorE"
_COUNTER_SIZE = 3 * _WORD  # A vtable pointer, the reference counts, then the version.


def _word(address: int) -> int:
    return ctypes.c_size_t.from_address(address).value


def _handle_offset(library: ctypes.CDLL, probe: torch.Tensor) -> int:
    if hasattr(library, "torch_tensor_from_pyobject"):  # From 2.14, torch can show what a handle is.
        handle = ctypes.c_void_p()
        if library.torch_tensor_from_pyobject(ctypes.py_object(probe), ctypes.byref(handle)):
            raise OSError("torch gave no handle")
        holds_impl = _word(handle.value or 0) == probe._cdata
        library.aoti_torch_delete_tensor_object(handle)
        if not holds_impl:
            raise OSError("a handle is not the address of a TensorImpl pointer")
    offsets = range(object.__basicsize__, torch._C.TensorBase.__basicsize__, _WORD)
    return next(offset for offset in offsets if _word(id(probe) + offset) == probe._cdata)


def _version_offsets(library: ctypes.CDLL, probe: torch.Tensor, handle: int) -> tuple[int, int]:
    """Return where a `TensorImpl` points to its version counter, and where that holds the version."""
    locate = ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.c_size_t)((_VERSION_COUNTER, library))
    field = locate(handle)
    for _ in range(7):  # Past any reference count.
        torch.autograd.graph.increment_version(probe)
    counter = _word(field)
    return field - probe._cdata, next(
        offset
        for offset in range(_WORD, _COUNTER_SIZE, 4)
        if ctypes.c_uint32.from_address(counter + offset).value == probe._version
    )


def _element_sizes(library: ctypes.CDLL) -> dict[int, int]:
    """Return the bytes in an element, by the shim's code for its dtype."""
    return {library[f"aoti_torch_dtype_{name}"](): getattr(torch, name).itemsize for name in _DTYPES}


def _describe_torch() -> dict[str, Any]:
    path = next((Path(torch.__file__).parent / "lib").glob("*torch_cpu.[sd][oyl]*"))
    library = ctypes.PyDLL(str(path))  # torch has loaded it already. Calls through a PyDLL hold the GIL.
    probe = torch.empty(2, device="cpu")
    handle_offset = _handle_offset(library, probe)
    counter_offset, version_offset = _version_offsets(library, probe, id(probe) + handle_offset)
    return {
        name: ctypes.cast(library[f"aoti_torch_{name}"], ctypes.c_void_p).value or 0 for name in _FUNCTIONS
    } | {
        "handle_offset": handle_offset,
        "counter_offset": counter_offset,
        "version_offset": version_offset,
        "plain_vtable": _word(probe._cdata),
        "element_sizes": _element_sizes(library),
        "cpu": library.aoti_torch_device_type_cpu(),
    }


def _reads_correctly() -> bool:
    base = torch.empty(2, 3, 4, 5, 6, 7, device="cpu")
    torch.autograd.graph.increment_version(base)
    probes = base, base[1, :, 2], torch.nn.Parameter(torch.empty((), device="cpu"))
    return all(
        extension.native.direct_sizes(probe) == list(probe.shape)
        and extension.native.stamp(probe) == probe._version
        for probe in probes
    )


def activate() -> bool:
    """Have the C++ walk read tensors through the shim if that proves right, and tell whether it does."""
    try:
        with torch.inference_mode(False), torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            extension.native.use_shim(_describe_torch())
            if _reads_correctly():
                return True
    except AttributeError, OSError, StopIteration:
        pass
    extension.native.use_shim(None)
    return False
