"""The wgpu backend. Only GPU workers and the probe import it."""
