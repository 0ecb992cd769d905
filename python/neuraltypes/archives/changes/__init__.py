"""Restores what changed in a model after its constructor, where the state dict does not show it."""
