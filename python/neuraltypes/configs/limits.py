"""The limits on a config. One that is past any of them is refused."""

MAX_CONFIG_BYTES = 64 * 2**20
MAX_CONFIG_VALUES = 2_000_000
MAX_CONFIG_DEPTH = 64
MAX_REFERENCES = 100_000
