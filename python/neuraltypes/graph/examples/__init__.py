"""Inputs for a model, made from what it declares."""

from neuraltypes.graph.examples.inputs import example_inputs, examples_for
from neuraltypes.graph.examples.trial import GuessError

__all__ = ["GuessError", "example_inputs", "examples_for"]
