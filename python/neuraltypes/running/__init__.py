"""What the tools that run a model share: reading its arguments and axes, and leaving it unchanged."""
