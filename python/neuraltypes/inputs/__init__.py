"""Inputs for a model, made from what it declares, the names of its arguments, or its config."""

from neuraltypes.inputs.examples import example_inputs, examples_for
from neuraltypes.inputs.fitting import GuessError

__all__ = ["GuessError", "example_inputs", "examples_for"]
