"""What a text model carries besides its graph, so that a client needs neither its repository nor transformers.

The settings are plain data in the graph. The tokenizer may be tens of megabytes, so it lies in the store beside the
weights, under a key that no node reads: no worker ever loads it, and a client fetches it when it first needs it.
"""

from collections.abc import Mapping
from typing import Any, Literal

import msgspec
import numpy as np

from tensorbroker_protocol.messages.objects import TOKENIZER_PATH
from tensorbroker_protocol.ops.dtypes import Array

(TOKENIZER,) = TOKENIZER_PATH  # its key among the weights

Task = Literal["embed", "rerank", "classify", "generate", "other"]
Pooling = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
Activation = Literal["identity", "sigmoid", "tanh", "relu", "gelu"]


class Dense(msgspec.Struct, frozen=True, kw_only=True):
    """A layer after the pooling: `activation(x @ weight.T + bias)`. Both are keys of the model's weights."""

    weight: str
    bias: str | None = None
    activation: Activation = "identity"
    normalize_input: bool = False
    use_residual: bool = False  # its input is then added to its result,
    projection: str | None = None  # after a product with this weight, if their widths differ


class TextSettings(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The names are those of sentence-transformers and transformers.

    The model takes `input_ids`, and perhaps `attention_mask` and `token_type_ids`, each of shape (texts, length).
    An embedding is its output, pooled, through `dense`, normalised and cut to `truncate_dim`, in that order.
    A score is the `activation` of its output, which has shape (texts, 1).
    """

    task: Task
    output: str | None = None  # the one that is read, if it is not the first
    max_length: int | None = None  # in tokens, special ones included. For a decoder, its context
    truncation_side: Literal["right", "left"] = "right"
    prompts: dict[str, str] = {}
    default_prompt_name: str | None = None

    pooling: tuple[Pooling, ...] = ()  # their results are joined. With none, the output has one row for each text
    include_prompt: bool = True  # are a prompt's tokens pooled too?
    dense: tuple[Dense, ...] = ()
    normalize: bool = False
    truncate_dim: int | None = None

    activation: Activation = "identity"

    chat_template: str | None = None
    special_tokens: dict[str, str] = {}  # what a template may name, such as "bos_token"
    end_tokens: tuple[int, ...] = ()

    def plain(self) -> dict[str, Any]:
        """For `Graph.text`. A value that is not allowed raises ValueError now, and not in a client."""
        checked = self.of(msgspec.to_builtins(self))
        plain: dict[str, Any] = msgspec.to_builtins(checked, order="sorted")
        return plain

    @classmethod
    def of(cls, plain: Mapping[str, Any]) -> "TextSettings":
        return msgspec.convert(plain, cls)


def tokenizer_weights(tokenizer_json: str) -> dict[str, Array]:
    """To be held with the model's weights.

    `tokenizer_json` is what `tokenizers.Tokenizer.to_str` gives, and must do all that is done to a text, such as
    lowering its case. Its own truncation and padding are ignored.
    """
    return {TOKENIZER: np.frombuffer(tokenizer_json.encode(), "uint8")}
