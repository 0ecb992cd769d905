"""Inputs for a model, made from what it declares."""

from neuraltypes.graph.examples.fitting import GuessError
from neuraltypes.graph.examples.inputs import example_inputs, examples_for

__all__ = ["GuessError", "example_inputs", "examples_for"]
