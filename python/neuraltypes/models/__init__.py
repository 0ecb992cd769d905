"""Modules that declare their types, and their configs, archives and pretrained weights."""

import time

IMPORTED_AT = time.time()
"""Tells a distributed save which posts are from before a restart. What saves is imported too late to tell."""
