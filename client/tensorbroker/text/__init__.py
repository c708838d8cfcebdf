"""Embeddings, scores and generated text, from a model that carries its tokenizer. It needs no PyTorch."""

from tensorbroker.text._encoding import Usage, embed, embed_async, rerank, rerank_async
from tensorbroker.text._generating import AsyncTextStream, TextStream, chat, chat_async, complete, complete_async

__all__ = [
    "AsyncTextStream",
    "TextStream",
    "Usage",
    "chat",
    "chat_async",
    "complete",
    "complete_async",
    "embed",
    "embed_async",
    "rerank",
    "rerank_async",
]
