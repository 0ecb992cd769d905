"""Checks code that has no decorators, by adding them as it is compiled."""
