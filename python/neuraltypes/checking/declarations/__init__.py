"""Reads what a function declares, in any spelling, and makes a plan of it."""
