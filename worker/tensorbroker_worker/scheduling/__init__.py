"""Which calls run together, at which shape, and when."""
