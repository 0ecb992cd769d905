"""Inputs for a model, made from what it declares."""

from neuraltypes.graph.examples.inputs import example_inputs, examples_for

__all__ = ["example_inputs", "examples_for"]
