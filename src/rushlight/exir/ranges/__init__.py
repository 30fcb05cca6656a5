"""Dynamic sizes: what the user declared, and the conditions that a trace puts on them."""
