"""The checker: declarations become a plan, and a walk compares each call with it."""
