"""Configs: YAML, references, building objects from them, and what an untrusted one may build."""
