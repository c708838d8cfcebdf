"""How a Python function becomes a program that serves many sizes."""
