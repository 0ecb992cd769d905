"""The members of a `.nemo` archive, and the limits on what is read from one."""

import os
from typing import TypeAlias

StrPath: TypeAlias = str | os.PathLike[str]

FORMAT_VERSION = 1
MANIFEST = "neuraltypes.json"
CONFIG = "model_config.yaml"
WEIGHTS = "model_weights.ckpt"
ARTIFACT_PREFIX = "nemo:"
"""What a config value starts with when it names a member."""

MAX_MEMBERS = 10_000
MAX_CONFIG_BYTES = 64 * 2**20
MAX_CONFIG_VALUES = 2_000_000
MAX_CONFIG_DEPTH = 64
MAX_REFERENCES = 100_000
