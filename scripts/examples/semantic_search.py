"""Semantic search with all-MiniLM-L6-v2. One process publishes the model and an index, and several query them."""

import argparse
import multiprocessing

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import tensorbroker as tb

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
DOCUMENTS = [
    "Knead the dough and leave it to rise overnight.",
    "The striker scored twice in the second half.",
    "Interest rates went up again this quarter.",
    "A telescope can show the rings of Saturn.",
    "Check the tyre pressure before a long drive.",
    "Puppies need their first vaccinations at eight weeks.",
]
QUERIES = ["how to bake bread", "football results", "looking at planets", "taking a dog to the vet"]


def tokens(sentences):
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()
    rows = [one.ids[: sum(one.attention_mask)] for one in map(tokenizer.encode, sentences)]
    width = -(-max(map(len, rows)) // 16) * 16  # calls of one shape can be batched together
    ids = np.array([row + [0] * (width - len(row)) for row in rows])
    return {"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": np.zeros_like(ids)}


def embed(model, inputs):
    """The mean of each sentence's tokens, at unit length."""
    totals = tb.sum(model(**inputs) * inputs["attention_mask"][..., None].astype(np.float32), axis=1)
    return totals / tb.linalg.vector_norm(totals, axis=1, keepdims=True)


def search(query):
    """This needs neither the model's file nor the onnx package."""
    scores = tb.lookup("search index") @ embed(tb.lookup("minilm"), tokens([query]))[0]
    return DOCUMENTS[int(tb.argmax(scores))], float(tb.max(scores))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("queries", nargs="*", default=QUERIES)
    queries = parser.parse_args().queries
    model = tb.publish("minilm", tb.onnx.load(hf_hub_download(REPOSITORY, "onnx/model.onnx")))
    tb.publish("search index", embed(model, tokens(DOCUMENTS)))
    with multiprocessing.get_context("spawn").Pool(min(4, len(queries))) as processes:
        for query, (document, score) in zip(queries, processes.map(search, queries)):
            print(f"{query}: {document} ({score:.2f})")
    tb.unpublish("minilm")
    tb.unpublish("search index")


if __name__ == "__main__":
    main()
