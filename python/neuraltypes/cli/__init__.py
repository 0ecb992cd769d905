"""The `neuraltypes` command."""

from neuraltypes.cli.running import main

__all__ = ["main"]
