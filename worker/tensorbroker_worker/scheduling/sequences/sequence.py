"""One text that is being generated."""

from array import array
from collections import Counter
from hashlib import sha256
from math import inf

from tensorbroker_protocol.errors import Failure
from tensorbroker_protocol.messages.compute import Generate
from tensorbroker_protocol.ops.sequences import PAGE_TOKENS
from tensorbroker_protocol.sampling import Adjustments
from tensorbroker_worker.scheduling.calls import Caller


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class Sequence:
    """Its counts of tokens include the prompt."""

    def __init__(self, request: Generate, owner: Caller, key: bytes, now: float) -> None:
        """Only sequences with the same `key` share pages, or timing would tell one user another's prompt."""
        self.number, self.owner, self.sampling = request.stream, owner, request.sampling
        self.ends, self.wants_logprobs = frozenset(request.ends), request.logprobs
        self.most, self.allowed = request.most, request.allowed
        self.deadline = inf if request.timeout is None else now + request.timeout
        self.filters = request.sampling.filters().tobytes()
        self.has_penalties = request.sampling.has_penalties
        self.is_adjusted = self.has_penalties or bool(request.sampling.logit_bias)

        self.tokens = array("i", request.tokens)
        self.length = len(self.tokens)  # with the draws that are still on the device
        self.draw = 0  # the number of its last draw, among those of that step
        self.table = array("i")  # its pages. It has none unless it is running
        self.computed = 0  # the tokens that steps have been given since it last had no pages
        self.named = 0  # its first pages, which can be found by their prefixes
        self.turn = 0  # its place in the order of arrivals
        self.is_suspect = request.isolated  # or it was in a step that failed, and has had none alone since
        # Its first token comes of a prompt's kernels, and its second of those that decode.
        self.isolated_until = self.length + 2 if request.isolated else 0
        self.has_ended = False

        self._root, self._prefixes = sha256(key).digest(), list[bytes]()
        self._repeated = set(self.tokens) if self.has_penalties else set()
        self._counts, self._counted = Counter[int](), request.prompt_length

    @property
    def is_isolated(self) -> bool:
        return len(self.tokens) < self.isolated_until

    def prefixes(self, pages: int) -> list[bytes]:
        """For each of at least so many first pages, a digest of the key and of all tokens up to its end."""
        known = self._prefixes
        for start in range(len(known) * PAGE_TOKENS, pages * PAGE_TOKENS, PAGE_TOKENS):
            before = known[-1] if known else self._root
            known.append(sha256(before + self.tokens[start : start + PAGE_TOKENS].tobytes()).digest())
        return known

    def adjustments(self) -> Adjustments:
        if self.has_penalties:
            self._repeated.update(new := self.tokens[self._counted :])
            self._counts.update(new)
            self._counted = len(self.tokens)
        return self.sampling.adjustments(self._repeated, self._counts)

    def end(self, failure: Failure | None) -> None:
        """Tell its owner."""
