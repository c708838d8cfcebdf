"""Semantic search with all-MiniLM-L6-v2. One process publishes the model and an index, and several query them."""

import argparse
import multiprocessing

import tensorbroker as tb

DOCUMENTS = [
    "Knead the dough and leave it to rise overnight.",
    "The striker scored twice in the second half, and the visitors never recovered.",
    "Interest rates went up again.",
    "On a clear night, even a small telescope can show the rings of Saturn.",
    "Check the tyre pressure before a long drive.",
    "Puppies need their first vaccinations at eight weeks.",
]
QUERIES = ["how to bake bread", "football results", "looking at planets", "taking a dog to the vet"]


def search(query):
    """This needs neither the model's files nor PyTorch. Queries of any lengths share a batch."""
    vector = tb.text.embed(tb.lookup("minilm"), query)
    scores = (tb.lookup("search index") @ vector).numpy()
    return DOCUMENTS[scores.argmax()], scores.max()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("queries", nargs="*", default=QUERIES)
    queries = parser.parse_args().queries
    model = tb.publish("minilm", tb.transformers.load("hf://sentence-transformers/all-MiniLM-L6-v2"))
    tb.publish("search index", tb.text.embed(model, DOCUMENTS))
    with multiprocessing.get_context("spawn").Pool(min(4, len(queries))) as processes:
        for query, (document, score) in zip(queries, processes.map(search, queries)):
            print(f"{query}: {document} ({score:.2f})")
    tb.unpublish("minilm")
    tb.unpublish("search index")


if __name__ == "__main__":
    main()
