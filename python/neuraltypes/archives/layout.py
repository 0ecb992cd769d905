"""The members of an archive, and the limits on what is read from one."""

FORMAT_VERSION = 2
MANIFEST = "neuraltypes.json"
CONFIG = "model_config.yaml"
WEIGHTS = "model_weights.ckpt"
BUFFERS = "nonpersistent_buffers.bin"
"""The bytes of the buffers that a state dict leaves out. NeMo would refuse them among the weights."""
OTHER_TENSORS = "other_tensors.ckpt"
"""Plain tensor attributes, and the non-persistent buffers that are sparse, expanded or empty."""
INDEX = "state_dict.json"
"""In a safetensors file: what the state dict holds beside the file's tensors."""
ARTIFACT_PREFIX = "nemo:"
"""What a config value starts with when it names a member."""

MAX_MEMBERS = 10_000
