"""What computes. Each engine is one folder behind `interface.py`, and `registry.py` lists them."""
