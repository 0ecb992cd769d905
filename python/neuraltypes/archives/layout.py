"""The members of a `.nemo` archive, and the limits on what is read from one."""

FORMAT_VERSION = 1
MANIFEST = "neuraltypes.json"
CONFIG = "model_config.yaml"
WEIGHTS = "model_weights.ckpt"
ARTIFACT_PREFIX = "nemo:"
"""What a config value starts with when it names a member."""

MAX_MEMBERS = 10_000
