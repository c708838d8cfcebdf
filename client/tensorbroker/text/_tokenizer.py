"""From texts to a model's tokens, cut to its length as transformers cuts them, at a cost that the length bounds.

The library's own truncation reads a whole text first, and for a pair it keeps every combination of the parts that
it cuts off, which takes gigabytes for two long texts. So cutting and joining are done here, on lists of ids.
"""

from collections.abc import Sequence
from itertools import groupby, pairwise
from typing import Any, NamedTuple

try:
    import tokenizers
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"{error}: tb.text needs `pip install tensorbroker[text]`") from None

_CHARACTERS_PER_TOKEN = 8  # more than prose has, so that the first piece of a long text is usually enough
_PIECE = 2**15  # characters
_MARGIN = 256  # characters or tokens. What lies further from a token is taken to have no effect on it
_PROBE = "a 1"
# Unicode keeps these characters out of texts, for a program's own use. Inside a special token's spelling they
# keep it from being found, and a decoder's tokenizer then drops them.
BREAK = "\ufdd0\ufdd1"


class Tokens(NamedTuple):
    ids: list[int]
    types: list[int]


class _Part(NamedTuple):
    """Of what a model is given: one of the texts, by its number, or else these special tokens."""

    text: int | None
    ids: list[int]
    type: int


class Tokenizer:
    def __init__(self, content: bytes, drops_breaks: bool = False) -> None:
        self._tokenizer = tokenizer = tokenizers.Tokenizer.from_buffer(content)
        tokenizer.no_padding()
        tokenizer.no_truncation()
        probe = f"{_PROBE} {tokenizer.id_to_token(0)}"
        self._templates = {1: _template(tokenizer.encode(probe)), 2: _template(tokenizer.encode(probe, probe))}
        self.special = {n: x.content for n, x in tokenizer.get_added_tokens_decoder().items() if x.special}
        if drops_breaks:
            steps = [tokenizers.pre_tokenizers.Split(BREAK, "removed"), tokenizer.pre_tokenizer]
            tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Sequence([x for x in steps if x is not None])

    def added(self, count: int) -> int:
        """How many special tokens go with one text, or with a pair."""
        return sum([len(part.ids) for part in self._templates[count]])

    def has(self, token: int) -> bool:
        return 0 <= token < 2**32 and self._tokenizer.id_to_token(token) is not None

    def ids(self, texts: Sequence[str]) -> list[list[int]]:
        """With no special tokens. Other threads may run meanwhile."""
        return [encoding.ids for encoding in self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)]

    def text(self, ids: list[int]) -> str:
        """With any special tokens."""
        text: str = self._tokenizer.decode(ids, skip_special_tokens=False)
        return text

    def joined(self, *texts: list[int]) -> Tokens:
        """One text or a pair, with the special tokens."""
        ids, types = list[int](), list[int]()
        for part in self._templates[len(texts)]:
            more = part.ids if part.text is None else texts[part.text]
            ids += more
            types += [part.type] * len(more)
        return Tokens(ids, types)

    def shortened(self, text: str, count: int, from_end: bool) -> str:
        """A text of bounded length with the same first `count` tokens, or the same last ones."""
        kept, read, size = "", 0, _CHARACTERS_PER_TOKEN * count + _MARGIN
        while True:
            start = max(0, len(text) - read - size) if from_end else read
            kept = text[start : len(text) - read] + kept if from_end else kept + text[start : start + size]
            if (read := read + size) >= len(text):
                return kept
            (encoding,) = self._tokenizer.encode_batch([kept], add_special_tokens=False)
            words = encoding.word_ids[:: -1 if from_end else 1]
            # The piece may end inside a word, whose tokens are then not to be trusted, unless they are far away.
            if len(words) > count + _MARGIN // 8 and words[count] != words[-1]:
                return kept
            if len(words) > count + _MARGIN and len(kept) > _PIECE:
                return kept
            kept = self._squeezed(kept, encoding)
            size = max(len(kept), min(2 * size, _PIECE))

    def _squeezed(self, text: str, encoding: Any) -> str:
        """Without the middle of each long stretch that is one token or none, such as an unknown word or blanks."""
        edges = sorted({0, len(text), *[edge for span in encoding.offsets for edge in span]})
        squeezed = "".join(
            text[start:end] if end - start <= 2 * _MARGIN else text[start:][:_MARGIN] + text[end - _MARGIN : end]
            for start, end in pairwise(edges)
        )
        return squeezed if len(squeezed) < len(text) and self.ids([squeezed]) == [encoding.ids] else text


def _template(encoding: Any) -> list[_Part]:
    tokens = zip(encoding.sequence_ids, encoding.type_ids, encoding.ids)
    return [
        _Part(text, [token[2] for token in run] if text is None else [], kind)
        for (text, kind), run in groupby(tokens, lambda token: token[:2])
    ]
