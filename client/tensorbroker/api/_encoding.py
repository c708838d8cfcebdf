"""Embeddings as OpenAI has them, and reranking as Cohere and vLLM do."""

import asyncio
import base64
import os
from math import inf
from typing import Any

import msgspec
import numpy as np

from tensorbroker import text
from tensorbroker.api._errors import Refusal
from tensorbroker.api._exchange import Exchange
from tensorbroker.api._models import Served
from tensorbroker.api._parameters import Embedding, Reranking, each_text, unsupported
from tensorbroker_protocol.ops.dtypes import Array

_MAX_INPUTS = 2048
_NUMBERS_PER_TURN = 2**14  # of the event loop, which take a few milliseconds to write


async def embed(exchange: Exchange, body: dict[str, Any]) -> None:
    asked = Embedding.of(body)
    texts = each_text("input", asked.input, _MAX_INPUTS)
    if asked.prompt_name is not None and not isinstance(texts[0], str):
        raise Refusal(400, "prompt_name goes with strings, since token ids are taken as they are", "prompt_name")

    async def embedded(served: Served) -> tuple[Array, text.Usage]:
        usage = text.Usage()
        rows = _finite(await text.embed_async(served.model, texts, prompt_name=asked.prompt_name, usage=usage))
        if asked.dimensions is not None:
            rows = _shortened(rows, asked.dimensions, served.settings.normalize)
        return rows, usage

    rows, usage = await exchange.models.run(asked.model, "embed", embedded)
    data = []
    for index, row in enumerate(rows):
        vector = row.tolist() if asked.encoding_format == "float" else base64.b64encode(row.astype("<f4")).decode()
        data.append(msgspec.Raw(msgspec.json.encode({"object": "embedding", "index": index, "embedding": vector})))
        if len(data) % max(1, _NUMBERS_PER_TURN // row.size) == 0:
            await asyncio.sleep(0)
    await exchange.answer({"object": "list", "model": asked.model, "data": data, "usage": _counts(usage)})


async def rerank(exchange: Exchange, body: dict[str, Any]) -> None:
    asked = Reranking.of(body)
    texts = [document if isinstance(document, str) else document.text for document in asked.documents]

    async def scored(served: Served) -> tuple[Array, text.Usage]:
        if asked.max_tokens_per_doc is not None and asked.max_tokens_per_doc < (served.settings.max_length or inf):
            remedy = "Leave it out: a pair of texts is cut to the model's max_model_len."
            raise unsupported("max_tokens_per_doc", remedy)
        usage = text.Usage()
        return _finite(await text.rerank_async(served.model, asked.query, texts, usage=usage)), usage

    scores, usage = await exchange.models.run(asked.model, "rerank", scored)
    results = [
        {"index": index, "relevance_score": float(scores[index])}
        | ({"document": {"text": texts[index]}} if asked.return_documents else {})
        for index in np.argsort(-scores, stable=True)[: asked.top_n or None].tolist()
    ]
    await exchange.answer(
        {
            "id": f"rerank-{os.urandom(12).hex()}",
            "model": asked.model,
            "results": results,
            "usage": _counts(usage),
            "meta": {"tokens": {"input_tokens": usage.prompt_tokens}},
        }
    )


def _counts(usage: text.Usage) -> dict[str, int]:
    return {"prompt_tokens": usage.prompt_tokens, "total_tokens": usage.total_tokens}


def _finite(values: Array) -> Array:
    """JSON has no other numbers."""
    if not np.isfinite(values).all():
        raise Refusal(
            500, "the model gave NaN or infinity. Check its weights, and that its values fit its precision."
        )
    return values


def _shortened(rows: Array, dimensions: int, normalize: bool) -> Array:
    if dimensions > rows.shape[1]:
        raise Refusal(400, f"dimensions is {dimensions}, and the model gives {rows.shape[1]}", "dimensions")
    rows = rows[:, :dimensions]
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12) if normalize else rows
