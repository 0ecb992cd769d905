"""Decides what `@typecheck` wraps, and how."""
