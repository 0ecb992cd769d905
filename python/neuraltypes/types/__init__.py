"""What can be said about a tensor: its axes, its sizes, its dtype and the meaning of its elements."""
