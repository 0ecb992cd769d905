"""Follows the axes and the meaning of each tensor through the operations of torch."""
