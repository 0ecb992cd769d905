"""Shows a trace as a picture, with repeated layers folded into one."""
