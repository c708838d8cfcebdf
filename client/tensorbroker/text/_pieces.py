"""From tokens to pieces of text, as they come. Both a character and a stop string may span several tokens."""

from collections.abc import Sequence

from tensorbroker.text._tokenizer import Tokenizer

_UNFINISHED = "\ufffd"


class Detokenizer:
    """A token's text may depend on the one before, so each is decoded after those of the last piece.

    The library's DecodeStream does the same, but it cannot give up what it holds at the end, and it raises an error
    where bytes that a model has drawn are no valid UTF-8.
    """

    def __init__(self, tokenizer: Tokenizer, continues: bool) -> None:
        """A text that `continues` a prompt keeps the space before its first word."""
        self._tokenizer = tokenizer
        self._before = tokenizer.ids(["a"])[0] if continues else []
        self._known = tokenizer.text(self._before)
        self._held: list[int] = []

    def add(self, token: int) -> str:
        if token in self._tokenizer.special:
            return ""
        self._held.append(token)
        if not (piece := self.rest()) or piece.endswith(_UNFINISHED):
            return ""
        self._before, self._held = self._held, []
        self._known = self._tokenizer.text(self._before)
        return piece

    def rest(self) -> str:
        """The text of the tokens that are held back."""
        text = self._tokenizer.text(self._before + self._held)
        # With byte fallback, one bad byte spoils its whole run, with the characters that have been given already.
        return text[len(self._known) :] if text.startswith(self._known) else self._tokenizer.text(self._held)


class Stops:
    """Holds back whatever may be the start of a stop string."""

    def __init__(self, strings: Sequence[str]) -> None:
        self.found = False
        self.held = ""
        self._strings = strings

    def add(self, piece: str) -> str:
        """The text that is now known to come before any stop."""
        if not (self._strings and piece):
            return piece
        text = self.held + piece
        if starts := [start for string in self._strings if (start := text.find(string)) >= 0]:
            self.found, self.held = True, ""
            return text[: min(starts)]
        start = min([_start_of(string, text) for string in self._strings])
        self.held = text[start:]
        return text[:start]


def _start_of(string: str, text: str) -> int:
    """Of the longest end of the text that the string begins with."""
    start = text.find(string[0])
    while start >= 0 and not string.startswith(text[start:]):
        start = text.find(string[0], start + 1)
    return len(text) if start < 0 else start
