"""`pytest -p public_getters`: hides the fields of tensors, so the C++ walk must use the public getters."""

import ctypes
from unittest import mock

with mock.patch.object(ctypes, "string_at", return_value=b""):
    from neuraltypes.torch_internals.version_counters import READS_DIRECTLY

assert not READS_DIRECTLY
