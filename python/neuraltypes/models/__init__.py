"""Modules that declare their types."""
