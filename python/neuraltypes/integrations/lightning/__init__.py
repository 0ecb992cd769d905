"""For Lightning: the adapter that trains a `ModelDesc`, and callbacks that verify a model."""

from neuraltypes.integrations.lightning.adapter import ModelDescAdapter

__all__ = ["ModelDescAdapter"]
