"""Semantic search with all-MiniLM-L6-v2. One process publishes the model and an index, and several query them."""

import argparse
import functools
import multiprocessing

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import tensorbroker as tb

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
DOCUMENTS = [
    "Knead the dough and leave it to rise overnight.",
    "The striker scored twice in the second half, and the visitors never recovered.",
    "Interest rates went up again.",
    "On a clear night, even a small telescope can show the rings of Saturn.",
    "Check the tyre pressure before a long drive.",
    "Puppies need their first vaccinations at eight weeks.",
]
QUERIES = ["how to bake bread", "football results", "looking at planets", "taking a dog to the vet"]


@functools.cache
def tokenizer():
    return Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))


def tokens(sentence):
    encoded = tokenizer().encode(sentence)
    ids = np.array([encoded.ids[: sum(encoded.attention_mask)]])  # the tokenizer's own padding is dropped
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def direction(xp, states):
    """The mean of a sentence's tokens, at unit length."""
    mean = xp.mean(states[0], axis=0)
    return mean / xp.linalg.vector_norm(mean)


def embed(sentence):
    """This needs neither the model's file nor the onnx package. Sentences of any lengths share a batch."""
    return direction(tb, tb.lookup("minilm")(**tokens(sentence)))


def search(query):
    vector = embed(query)
    scores = (tb.lookup("search index") @ vector).numpy()
    return DOCUMENTS[scores.argmax()], scores.max(), vector.numpy()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("queries", nargs="*", default=QUERIES)
    queries, path = parser.parse_args().queries, hf_hub_download(REPOSITORY, "onnx/model.onnx")
    tb.publish("minilm", tb.onnx.load(path))
    vectors = list(tb.publish("search index", tb.stack(list(map(embed, DOCUMENTS)))).numpy())
    with multiprocessing.get_context("spawn").Pool(min(4, len(queries))) as processes:
        for query, (document, score, vector) in zip(queries, processes.map(search, queries)):
            print(f"{query}: {document} ({score:.2f})")
            vectors.append(vector)
    tb.unpublish("minilm")
    tb.unpublish("search index")

    import onnxruntime  # only to check the answers

    session = onnxruntime.InferenceSession(path)
    expected = [direction(np, session.run(None, tokens(sentence))[0]) for sentence in DOCUMENTS + queries]
    print(f"the largest difference from onnxruntime is {np.abs(np.subtract(vectors, expected)).max():.1e}")


if __name__ == "__main__":
    main()
