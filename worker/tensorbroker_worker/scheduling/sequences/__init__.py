"""Generation: one step of a decoder serves all of its sequences, through a KV cache in pages."""
