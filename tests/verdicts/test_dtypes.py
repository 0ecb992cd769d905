import numpy as np
import pytest
import torch
from probes import FAIL, PASS, assert_verdict, returning, taking

from neuraltypes import spec

FAMILIES = {
    "float": "float16 bfloat16 float32 float64 float8_e4m3fn float8_e5m2",
    "int": "int8 int16 int32 int64 uint8 uint16 uint32 uint64",
    "bool": "bool",
    "complex": "complex64 complex128",
}
NAMES = " ".join(FAMILIES.values()).split()
VALUES = [(name, torch.empty(2, dtype=getattr(torch, name))) for name in NAMES] + [
    (name, np.empty(2, dtype=name)) for name in NAMES if "float8" not in name and name != "bfloat16"
]


@pytest.mark.parametrize(
    ("dtype", "accepted"),
    [
        (None, " ".join(NAMES)),
        *FAMILIES.items(),
        *[(getattr(torch, name), name) for name in NAMES],
        ((torch.float16, torch.int64), "float16 int64"),
    ],
    ids=str,
)
def test_a_dtype_accepts_its_own_and_no_other(dtype, accepted):
    consume = taking(spec("n", dtype=dtype))
    for name, value in VALUES:
        assert_verdict(name in accepted.split(), consume, value)


def test_an_outputs_dtype_is_checked():
    assert_verdict(FAIL, returning(torch.zeros(2), {"y": spec("n", dtype="int")}))


@pytest.mark.parametrize(
    ("value", "dtype", "verdict"),
    [
        (np.zeros(2, dtype=">f4"), torch.float32, PASS),
        (np.zeros(2, dtype=np.longlong), torch.int64, PASS),
        (np.zeros(2, dtype=np.longdouble), "float", PASS),
        (np.array(["a", "b"]), None, PASS),
        (np.array(["a", "b"]), "int", FAIL),
        (np.array([1.0, None]), "float", FAIL),
    ],
)
def test_numpys_own_dtypes_are_understood(value, dtype, verdict):
    assert_verdict(verdict, taking(spec("n", dtype=dtype)), value)
