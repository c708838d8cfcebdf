"""The device at work: buffers, submissions and transfers."""
