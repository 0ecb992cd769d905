"""What every tool that runs a model shares: its arguments, nests, axis roles and isolation."""
