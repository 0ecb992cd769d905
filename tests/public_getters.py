"""`pytest -p public_getters`: hides torch's C shim, so that the C++ walk must use the public getters."""

import ctypes
from unittest import mock

with mock.patch.object(ctypes, "PyDLL", side_effect=OSError):
    from neuraltypes.torch_internals.version_counters import READS_DIRECTLY

assert not READS_DIRECTLY
