"""Modules that declare their types, and their configs, archives and pretrained weights."""
