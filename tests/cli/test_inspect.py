import os
import subprocess
import sys

import pytest
import torch
from torch import nn

from neuraltypes import NeuralModule


class Tagger(NeuralModule):
    built = 0

    def __init__(self, vocabulary, note, limit):
        super().__init__()
        Tagger.built += 1
        self.register_artifact("vocabulary", vocabulary)
        self.head = nn.Linear(3, 400, dtype=torch.bfloat16)
        self.register_buffer("odd\x1b[2J", torch.tensor(1))


@pytest.fixture(autouse=True)
def _archive(write):
    write("words.txt", "a\nb\n")
    Tagger("words.txt", "naïve\x1b[31m", float("inf")).save_to("my tagger.nemo")


def test_it_shows_the_config_the_artifacts_and_the_tensors_and_builds_nothing(run):
    built = Tagger.built
    ran = run("inspect", "my tagger.nemo")
    assert (ran.status, Tagger.built) == (0, built)
    lines = [" ".join(line.split()) for line in ran.out.splitlines()]
    assert {"limit: .inf", "1 artifact", "3 tensors with 1,601 values", "head.weight bfloat16[400, 3]"} <= {
        *lines
    }
    assert lines[0].endswith(".Tagger") and any(line.endswith("words.txt 4 bytes") for line in lines)
    assert "naïve" in ran.out and "\x1b" not in ran.out


def test_the_json_is_valid_and_has_the_same(run):
    data = run("inspect", "--json", "my tagger.nemo").json
    assert (data["config"]["note"], data["config"]["limit"]) == ("naïve\x1b[31m", "Infinity")
    assert data["tensors"]["head.bias"] == {"shape": [400], "dtype": "bfloat16"}
    assert (list(data["artifacts"].values()), data["format_version"]) == ([4], 2)


@pytest.mark.parametrize("name", ["absent.nemo", "words.txt", "."])
def test_what_is_no_archive_gets_one_line(run, name):
    assert run("inspect", name).error.startswith(name)


def test_an_ascii_terminal_and_a_closed_pipe_cause_no_error():
    command = [sys.executable, "-m", "neuraltypes", "inspect", "my tagger.nemo"]
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=environment
    ) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


def test_it_reads_a_safetensors_file(run):
    Tagger.restore_from("my tagger.nemo").save_to("tagger.safetensors")
    assert "Format  version 2, in safetensors" in run("inspect", "tagger.safetensors").out
    tar, ours = (run("inspect", "--json", name).json for name in ["my tagger.nemo", "tagger.safetensors"])
    assert ours == tar | {"container": "safetensors"}
