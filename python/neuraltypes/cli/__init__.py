"""The `neuraltypes` command."""

from neuraltypes.cli.commands import main

__all__ = ["main"]
