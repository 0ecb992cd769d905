"""Modules that declare their types, and their configs, archives and pretrained weights."""

import time

IMPORTED_AT = time.time()
"""When this process started, roughly. `ranks.py` needs it, but is imported only at the first save."""
