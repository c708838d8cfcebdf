"""Four processes embed sentences of natural length through one worker.

The model is an ONNX file, so that nothing needs PyTorch. It ends with 3 if it cannot get the model.
"""

import codecs
import contextlib
import functools
import io
import multiprocessing
import sys
import time

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import tensorbroker as tb

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
PROCESSES, SECONDS = 4, 4

with contextlib.redirect_stdout(io.StringIO()):
    import this

SENTENCES = [line for line in codecs.decode(this.s, "rot13").splitlines()[1:] if line]


@functools.cache
def tokenizer():
    return Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))


def tokens(sentence):
    encoded = tokenizer().encode(sentence)
    ids = np.array([encoded.ids[: sum(encoded.attention_mask)]])  # the tokenizer's own padding is dropped
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def direction(states):
    """The mean of a sentence's tokens, at unit length."""
    mean = np.mean(states[0], axis=0)
    return mean / np.linalg.norm(mean)


def embed_for_a_while(backend):
    """Each process has no GPU context, and no copy of the model."""
    with tb.connect(backend=backend) as client:
        model, inputs, count = tb.lookup("demo"), list(map(tokens, SENTENCES)), 0
        started = time.perf_counter()
        while not count or time.perf_counter() < started + SECONDS:
            vectors = [direction(model(each).numpy()) for each in inputs]
            count += len(vectors)
        return vectors, count / (time.perf_counter() - started), client.stats().merged_calls / count


def main():
    try:
        path, _ = hf_hub_download(REPOSITORY, "onnx/model.onnx"), tokenizer()
    except Exception as error:
        print(f"{REPOSITORY} cannot be downloaded: {str(error).splitlines()[0]}", file=sys.stderr)
        return 3
    with tb.connect() as client, multiprocessing.get_context("spawn").Pool(PROCESSES) as processes:
        tb.publish("demo", tb.onnx.load(path))
        print(f"{PROCESSES} client processes on 1 worker: {client.backend}, with {client.engine}. Warming up ...")
        for _ in range(2):
            vectors, rates, shared = zip(*processes.map(embed_for_a_while, [client.backend] * PROCESSES, 1))
        tb.unpublish("demo")
    lengths = [tokens(sentence)["input_ids"].size for sentence in SENTENCES]
    print(f"{sum(rates):,.0f} sentences a second, of {min(lengths)} to {max(lengths)} tokens")
    print(f"{np.mean(shared):.0%} of the calls shared a batch with another process")
    print(f"the processes' answers differ by at most {np.ptp(vectors, axis=0).max():.0e}")
    pair = divmod(np.triu(np.inner(vectors[0], vectors[0]), 1).argmax(), len(SENTENCES))
    print("the two lines of the Zen of Python that are most alike:", *(SENTENCES[n] for n in pair), sep="\n  ")


if __name__ == "__main__":
    sys.exit(main())
