"""Column types, and the one set of rules for choosing, casting and joining them."""
