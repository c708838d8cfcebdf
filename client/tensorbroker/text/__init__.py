"""Embeddings and scores of texts, from a model that carries its tokenizer. It needs no PyTorch."""

from tensorbroker.text._encoding import Usage, embed, embed_async, rerank, rerank_async

__all__ = ["Usage", "embed", "embed_async", "rerank", "rerank_async"]
