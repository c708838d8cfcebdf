"""What one call of `embed` or `rerank` gives a model for each text: its prompt, its query, and how much is kept."""

import re
import sys
from collections.abc import Sequence

from tensorbroker._models.text import TextSettings
from tensorbroker.text._tokenizer import Tokenizer, Tokens

Text = str | list[int]

_SURROGATE = re.compile("[\ud800-\udfff]")
# Of a query and a text that are both cut, the longer may keep one token more. Their tokens are counted up to this
# many times the model's length, and past that their characters decide.
_COUNTED = 16
_UNLIMITED = sys.maxsize // 2**10


def chosen_prompt(settings: TextSettings, prompt: str | None, name: str | None) -> str:
    if prompt is not None:
        if name is not None:
            raise TypeError("give a prompt or a prompt_name, and not both")
        if not isinstance(prompt, str):
            raise TypeError(f"a prompt is a string, not {type(prompt).__name__}")
        return prompt
    if name is None:
        return settings.prompts.get(settings.default_prompt_name or "", "")
    prompts = {"query": "", "document": ""} | settings.prompts  # as sentence-transformers gives every model
    if name not in prompts:
        raise ValueError(f"the model has no prompt named {name!r}. It has {', '.join(map(repr, prompts))}.")
    return prompts[name]


class Inputs:
    def __init__(self, tokenizer: Tokenizer, settings: TextSettings, prompt: str, query: str | None) -> None:
        """With a query, each text is the second of a pair, and the prompt goes before the query."""
        self._tokenizer, self._from_end = tokenizer, settings.truncation_side == "left"
        added = tokenizer.added(1 if query is None else 2)
        self._room = self._count = max(0, (settings.max_length or _UNLIMITED) - added)
        self._prompt, self._query, self.unpooled = prompt, None, 0
        check_unicode(prompt, "the prompt")
        if query is not None:
            check_unicode(query, "the query")
            self._prompt, self._query_characters = "", len(prompt) + len(query)
            (self._query,) = tokenizer.ids(
                [tokenizer.shortened(prompt + query, _COUNTED * self._room, self._from_end)]
            )
            self._count = max(self._room, min(len(self._query), _COUNTED * self._room))
        elif prompt and not settings.include_prompt:
            ids = tokenizer.joined(self._cut(tokenizer.ids([prompt])[0], self._room)).ids
            self.unpooled = len(ids) - (bool(ids) and ids[-1] in tokenizer.special)

    def tokens(self, texts: Sequence[Text], first: int) -> list[Tokens]:
        """`first` is the number of the first of these among all the texts."""
        rows = self._tokenised([text if isinstance(text, str) else "" for text in texts], first)
        return [
            row if isinstance(text, str) else self._given(text, number)
            for number, (text, row) in enumerate(zip(texts, rows), first)
        ]

    def _given(self, ids: list[int], number: int) -> Tokens:
        """They are not cut, which would lose the special tokens at their end."""
        if len(ids) > (most := self._room + self._tokenizer.added(1)):
            raise ValueError(f"text {number} has {len(ids)} tokens, and the model's context has {most}: shorten it")
        for token in (min(ids), max(ids)) if ids else ():
            if not self._tokenizer.has(token):
                raise IndexError(f"text {number} holds {token}, which is no token's id in this model's tokenizer")
        return Tokens(ids, [0] * len(ids))

    def _tokenised(self, texts: Sequence[str], first: int) -> list[Tokens]:
        tokenizer, room, query = self._tokenizer, self._room, self._query
        try:
            rows = tokenizer.ids(
                [tokenizer.shortened(self._prompt + text, self._count, self._from_end) for text in texts]
            )
        except (TypeError, UnicodeError):
            for number, text in enumerate(texts, first):
                check_unicode(text, f"text {number}")
            raise
        if query is None:
            return [tokenizer.joined(self._cut(ids, room)) for ids in rows]
        return [self._pair(query, ids, len(text)) for ids, text in zip(rows, texts)]

    def _pair(self, query: list[int], ids: list[int], characters: int) -> Tokens:
        """The longer is cut first, as by the strategy `longest_first`."""
        room, shorter = self._room, min(len(query), len(ids))
        is_counted = shorter <= _COUNTED * room
        is_query_longer = len(query) > len(ids) if is_counted else self._query_characters > characters
        shorter = min(shorter, room // 2)
        kept = room - shorter if is_query_longer else shorter
        return self._tokenizer.joined(self._cut(query, kept), self._cut(ids, room - kept))

    def _cut(self, ids: list[int], count: int) -> list[int]:
        return ids if len(ids) <= count else ids[len(ids) - count :] if self._from_end else ids[:count]


def check_unicode(text: str, name: str) -> None:
    if not text.isascii() and (found := _SURROGATE.search(text)):
        raise ValueError(
            f"{name} has the lone surrogate {found[0]!r} at position {found.start()}, which is no character, so no "
            "tokenizer takes it. Mend the text first: text.encode(errors='replace').decode()"
        ) from None
