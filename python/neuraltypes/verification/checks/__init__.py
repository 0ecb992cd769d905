"""The checks of `verify`. Each has a file of its own."""
