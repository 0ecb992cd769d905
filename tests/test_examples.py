import re
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import neuraltypes

PROJECT = Path(__file__).parent.parent
EXAMPLES = PROJECT / "examples"

USAGE = """
from typing import Annotated

from torch import Tensor, nn
from typing_extensions import assert_type

from neuraltypes import LogitsType, spec, typecheck

Logits = Annotated[Tensor, spec("B V", LogitsType, dtype="float")]


@typecheck
def scale(x: Logits, *, by: float = 1.0) -> Logits:
    assert_type(x, Tensor)
    return x * by


class Head(nn.Module):
    @typecheck()
    def forward(self, x: Annotated[Tensor, spec("B D")]) -> Logits:
        x.no_such_method()  # attr-defined
        return x


def use(x: Tensor) -> None:
    assert_type(scale(x, by=2.0), Tensor)
    assert_type(Head().forward(x=x), Tensor)
    scale("text")  # arg-type
    scale(x, times=2.0)  # call-arg
    Head().forward()  # call-arg
"""


@pytest.fixture(scope="module")
def demo():
    return SimpleNamespace(**runpy.run_path(str(EXAMPLES / "train_characters.py")))


@pytest.fixture(scope="module")
def mypy_errors(tmp_path_factory):
    """(file name, line, error code) from one strict run on the examples and on USAGE."""
    usage = tmp_path_factory.mktemp("typing") / "usage.py"
    usage.write_text(USAGE)
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", EXAMPLES, usage]
    run = subprocess.run(command, cwd=PROJECT, capture_output=True, text=True, check=False)
    assert run.returncode == 1, run.stdout + run.stderr
    errors = re.findall(r"(\w+\.py):(\d+): error: .*\[([\w-]+)\]$", run.stdout, re.MULTILINE)
    return {(file, int(line), code) for file, line, code in errors}


def test_the_demo_learns_and_then_catches_the_miswiring(demo, capsys):
    demo.main(["--steps", "20"])
    printed = capsys.readouterr().out
    assert f"the {neuraltypes.backend()} backend" in printed
    first, last = map(float, re.search(r"Loss: (\S+) at first, (\S+) at last", printed).groups())
    assert last < 0.8 * first
    assert re.search(r"[\d.]+ ms with checks, [\d.]+ ms without", printed)
    error = printed.partition("NeuralTypeError: ")[2]
    assert error.startswith("negative_log_likelihood: input 'predictions'")
    assert "log_softmax" in error
    assert re.search(r"through +float, view", error)
    assert "0 findings. Watched 5 of 20 optimizer steps." in printed


@pytest.mark.parametrize(
    ("prepare", "message"),
    [
        (lambda path: None, "Cannot read .*text.txt"),
        (Path.mkdir, "Cannot read .*text.txt"),
        (lambda path: path.write_text("long enough " * 10, encoding="utf-16"), "not UTF-8"),
        (Path.touch, "too short: it has 0 characters"),
        (lambda path: path.write_text("x" * 64, encoding="utf-8-sig"), "too short: it has 64 characters"),
    ],
    ids=["missing", "directory", "UTF-16", "empty", "one character short"],
)
def test_the_demo_refuses_an_unusable_text_in_one_line(demo, tmp_path, prepare, message):
    prepare(tmp_path / "text.txt")
    with pytest.raises(SystemExit, match=message) as refusal:
        demo.main([str(tmp_path / "text.txt")])
    assert "\n" not in refusal.value.code


def test_the_demo_model_sees_neither_the_future_nor_other_rows(demo):
    torch.manual_seed(0)
    model = demo.CharacterTransformer(vocabulary=10)
    characters = torch.randint(9, (2, 8))
    edited = characters.clone()
    edited[0, 5] = 9
    changed = (model(characters) - model(edited)).abs().amax(-1) > 1e-5
    assert changed.tolist() == [[False] * 5 + [True] * 3, [False] * 8]


def test_the_annotations_example_shows_each_of_its_mistakes(capsys):
    runpy.run_path(str(EXAMPLES / "annotations.py"))["main"]()
    result, dtype, size, meaning = capsys.readouterr().out.split("\n\n")
    assert result == "[2, 16000] samples make [2, 40, 400] frames"
    assert "clips[1]" in dtype and "int16" in dtype
    assert "'lengths'" in size and "'audio'" in size
    assert "8000" in meaning and "16000" in meaning


def test_the_examples_pass_ruffs_defaults():
    pytest.importorskip("ruff")
    subprocess.run([sys.executable, "-m", "ruff", "check", "--isolated", "--no-cache", EXAMPLES], check=True)


def test_the_examples_pass_strict_mypy(mypy_errors):
    assert {error for error in mypy_errors if error[0] != "usage.py"} == set()


def test_mypy_sees_tensors_and_signatures_through_the_checker(mypy_errors):
    lines = enumerate(USAGE.splitlines(), start=1)
    expected = {("usage.py", number, line.partition("  # ")[2]) for number, line in lines if "  # " in line}
    assert {error for error in mypy_errors if error[0] == "usage.py"} == expected
