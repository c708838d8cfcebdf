"""The only files that transformers gets to see: clean copies of a model's settings, with no code and no weights."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tensorbroker.transformers._repository import Repository

VOCABULARIES = (
    "tokenizer.json",
    "vocab.txt",
    "vocab.json",
    "tekken.json",
    "tokenizer.model",
    "spiece.model",
    "spm.model",
    "sentencepiece.bpe.model",
    "sentencepiece.model",
)
_SETTINGS = (
    "config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)


@contextmanager
def staged(repository: Repository) -> Iterator[Path]:
    names = repository.names()
    # tokenizer.json has all that the older files have.
    vocabularies = VOCABULARIES[:1] if VOCABULARIES[0] in names else (*VOCABULARIES, "merges.txt", "bpe.codes")
    with tempfile.TemporaryDirectory() as folder:
        for name in (*_SETTINGS, *vocabularies):
            if name in names:
                if name.endswith(".json") and name not in vocabularies:
                    repository.json(name)  # this error names the file, and transformers' may not
                Path(folder, name).write_bytes(repository.content(name))
        yield Path(folder)
