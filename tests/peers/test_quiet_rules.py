"""The rules of a forward pass find nothing in other people's code, even where sizes are equal by chance."""

import sys
import warnings
from contextlib import closing

import pytest
import torch
from peers import jaxtyping_verdicts
from peers.architectures import ARCHITECTURES
from peers.jaxtyping_packages import RUNS
from workers import Worker

import neuraltypes
from neuraltypes.graph.flow.engine import Engine


def messages(program):
    found = []
    engine = Engine(found.append)
    engine.start()
    try:
        program()
    finally:
        engine.stop()
    return [finding.message for finding in found]


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_attention_that_is_written_out_is_quiet_when_all_sizes_are_alike(name):
    """The tiny models have 4 heads of 8 features."""
    model = ARCHITECTURES[name]()
    model.set_attn_implementation("eager")
    for size in 4, 8:
        inputs = neuraltypes.example_inputs(model, {"B": size, "T": size} if is_text(model) else {"B": size})
        with torch.no_grad():
            assert messages(lambda inputs=inputs: model(**inputs)) == []


def is_text(model):
    return model.main_input_name == "input_ids" and not hasattr(model.config, "vision_config")


def messages_under_the_hook(package):
    sys.meta_path.insert(0, jaxtyping_verdicts.Unused)
    hook = neuraltypes.install_import_hook(jaxtyping_verdicts.PARTS.get(package, package))
    with warnings.catch_warnings(action="ignore"), hook:
        steps = RUNS[package]()
        next(steps)
        return messages(lambda: list(steps))


@pytest.fixture(scope="module")
def worker():
    with closing(Worker()) as worker:
        yield worker


@pytest.mark.parametrize("package", ["nerfstudio", "transformer_lens", "sae_lens"])
def test_a_package_with_jaxtyping_annotations_is_quiet(worker, package):
    assert worker(messages_under_the_hook, package) == []
