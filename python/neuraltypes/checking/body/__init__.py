"""Checks inside the body of a function, against the sizes of its call."""
