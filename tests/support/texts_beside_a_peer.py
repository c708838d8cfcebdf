"""Greedy texts that a worker generates, checked against a peer's logits of the whole text.

If each token is the peer's likeliest after those before it, the text is the peer's own. Small seeded models often
repeat one token, so its probability is compared too.
"""

import asyncio
import pickle

import numpy as np

import tensorbroker as tb
from support.pools import kill
from tensorbroker_protocol.messages.compute import IDS
from tensorbroker_protocol.ops.graph import parse_template
from tensorbroker_protocol.ops.sequences import PAGE_TOKENS
from tensorbroker_worker.compiler.packing.decoder import decoder_of

OPTIONS = {"eos_token_id": [], "logprobs": True}


def paged_form(model):
    program, inputs, sizes = model._decoder.bound()
    ids = program.positions(len(inputs))[inputs.index(IDS)]
    return decoder_of(parse_template(program.structure), sizes, program.scalars, ids)


def prompts(*lengths, seed=0):
    rng = np.random.default_rng([seed, *lengths])
    return [rng.integers(4, 50, length).tolist() for length in lengths]


class Peer:
    """`logits_of` takes a list of ids."""

    def __init__(self, model, logits_of, tolerance=1e-4):
        self._pickled, self._logits_of, self._tolerance = pickle.dumps(model), logits_of, tolerance

    def model(self):
        """For the client that is now the default."""
        return pickle.loads(self._pickled)

    def check(self, prompt, tokens, count):
        ids, logprobs = map(list, zip(*tokens))
        logits = self._logits_of(prompt + ids[:-1])[len(prompt) - 1 :].astype("float64")
        logits -= logits.max(-1, keepdims=True)
        expected = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
        assert (len(ids), ids) == (count, logits.argmax(-1).tolist())
        np.testing.assert_allclose(logprobs, expected.max(-1), atol=self._tolerance)

    def alone(self, model, prompt, count):
        self.check(prompt, tokens := list(tb.generate(model, prompt, count, **OPTIONS)), count)
        return prompt + [token for token, _ in tokens]

    def together(self, model, texts, count):
        async def collect(prompt):
            return [token async for token in tb.generate_async(model, prompt, count, **OPTIONS)]

        async def collect_all():
            return await asyncio.gather(*map(collect, texts))

        for prompt, tokens in zip(texts, asyncio.run(collect_all())):
            self.check(prompt, tokens, count)

    def check_alone_in_company_and_from_a_prefix(self, client, model):
        text = self.alone(model, *prompts(11), 28)
        assert client.stats().generated_tokens >= 28  # so no loop in the client has stood in
        before = client.stats().reused_tokens
        self.alone(model, text + prompts(3)[0], 4)
        assert client.stats().reused_tokens - before == 2 * PAGE_TOKENS
        self.together(model, prompts(1, 2, 16, 17, 33), 18)

    def check_after_being_set_aside(self, address, backend):
        """Four texts of three pages each have room for seven."""
        with tb.connect(address, backend=backend):
            page_bytes = sum(layer.page.nbytes for layer in paged_form(self.model()).layers)
        with tb.connect(address, backend=backend, memory_limit=7 * page_bytes) as client:
            self.together(self.model(), prompts(13, 14, 15, 12, seed=1), 32)
            assert client.stats().preemptions > 0

    def check_across_a_killed_worker(self, client):
        """A stream runs only 64 tokens ahead of its reader, so this one cannot have ended by then."""
        (prompt,) = prompts(9)
        stream = tb.generate(self.model(), prompt, 80, **OPTIONS)
        first = [next(stream) for _ in range(5)]
        kill(client.worker.pid)
        self.check(prompt, first + list(stream), 80)
        assert client.stats().recoveries == 1
