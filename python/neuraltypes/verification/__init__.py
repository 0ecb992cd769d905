"""Checks for the bugs that have the right shape."""
