"""Shows a trace as a picture, with its like layers folded."""
