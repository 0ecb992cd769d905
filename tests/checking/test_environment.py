"""What is decided at import. One interpreter imports the package afresh for every case."""

import json
import os

import pytest

from neuraltypes import backend

PROGRAM = """
    import json, os, sys
    import torch

    def observe(environment, hidden):
        for name in [name for name in sys.modules if name.split(".")[0] == "neuraltypes"]:
            del sys.modules[name]
        for name in ["NEURALTYPES_BACKEND", "NEURALTYPES_DISABLE"]:
            os.environ.pop(name, None)
        os.environ.update(environment)
        sys.modules.update(dict.fromkeys(hidden))
        try:
            import neuraltypes as nt
        except Exception as error:
            return f"{type(error).__name__}: {error}"

        function = lambda x: None
        checked = nt.typecheck(input_types={"x": nt.NeuralType("BT")})(function)
        try:
            checked(torch.zeros(1))
        except nt.NeuralTypeError:
            return f"{nt.backend()} checks"
        return "unwrapped" if checked is function and nt.typecheck(function) is function else "unchecked"

    print(json.dumps({name: observe(*case) for name, case in json.loads(sys.argv[1]).items()}))
"""
EXTENSION = ["neuraltypes._native"]
CASES = {
    "default": ({}, []),
    "python": ({"NEURALTYPES_BACKEND": "python"}, EXTENSION),
    "missing": ({}, EXTENSION),
    "native-but-missing": ({"NEURALTYPES_BACKEND": "native"}, EXTENSION),
    "misspelled": ({"NEURALTYPES_BACKEND": "natve"}, EXTENSION),
    "empty": ({"NEURALTYPES_BACKEND": "", "NEURALTYPES_DISABLE": ""}, EXTENSION),
    "disabled": ({"NEURALTYPES_DISABLE": "1"}, EXTENSION),
    "not-disabled": ({"NEURALTYPES_DISABLE": "0"}, EXTENSION),
}


@pytest.fixture(scope="module")
def observed(run_python):
    return json.loads(run_python(PROGRAM, json.dumps(CASES)))


def test_the_suite_runs_on_the_backend_that_it_asked_for():
    assert backend() == (os.environ.get("NEURALTYPES_BACKEND") or "native")


@pytest.mark.parametrize(
    ("case", "outcome"),
    [
        ("default", "native checks"),
        ("python", "python checks"),
        ("missing", "python checks"),
        ("empty", "python checks"),
        ("disabled", "unwrapped"),
        ("not-disabled", "python checks"),
    ],
)
def test_the_environment_chooses_how_calls_are_checked(observed, case, outcome):
    assert observed[case] == outcome


@pytest.mark.parametrize(("case", "word"), [("native-but-missing", "ImportError"), ("misspelled", "natve")])
def test_a_backend_that_cannot_be_had_is_an_error(observed, case, word):
    assert word in observed[case]
    assert "NEURALTYPES_BACKEND" in observed[case]


def test_the_package_needs_no_optional_package(run_python):
    program = """
        import sys
        sys.modules.update(dict.fromkeys(["numpy", "jaxtyping", "beartype", "nemo", "lightning", "onnx"]))
        from typing import Annotated
        import torch
        from neuraltypes import *

        @typecheck
        def double(x: Annotated[torch.Tensor, spec("B", dtype="float")]):
            return x * 2

        try:
            double(torch.ones(1, dtype=torch.int64))
        except NeuralTypeError as error:
            print(error.port, double(torch.ones(1)).item())
    """
    assert run_python(program) == "x 2.0"
