"""What a model carries for `tb.text`: its tokenizer, and the settings that sentence-transformers would use."""

from pathlib import Path
from typing import Any

import transformers
from tokenizers import Tokenizer, normalizers

from tensorbroker._models.text import TextSettings
from tensorbroker.transformers._architecture import Architecture
from tensorbroker.transformers._refusal import Refusal, cause
from tensorbroker.transformers._sentence import Pipeline, activation_of
from tensorbroker.transformers._staging import VOCABULARIES

_UNLIMITED = 2**31  # transformers writes a far larger number for no limit


def tokenizer_of(folder: Path, pipeline: Pipeline, refusal: Refusal) -> Any:
    """None for a model that was saved without one, for which transformers would make up an empty one."""
    tokenizer = None
    if any((folder / name).exists() for name in VOCABULARIES):
        try:
            options = pipeline.tokenizer_options
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False, **options)
        except Exception as error:
            remedy = "Save it again with `tokenizer.save_pretrained`, which writes a tokenizer.json."
            refusal.add(f"transformers cannot read its tokenizer: {cause(error)}", remedy)
            return None
    if pipeline.embeds and not hasattr(tokenizer, "backend_tokenizer"):
        refusal.add(
            "It has no tokenizer that the `tokenizers` library runs",
            "Put its tokenizer.json beside its config.json.",
        )
    return tokenizer


def tokenizer_json(tokenizer: Any, pipeline: Pipeline) -> str:
    backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    backend.no_padding()
    backend.no_truncation()
    if pipeline.lowers:
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [backend.normalizer])])
    return str(backend.to_str())


def settings_of(
    architecture: Architecture, module: Any, tokenizer: Any, pipeline: Pipeline, refusal: Refusal
) -> TextSettings:
    config = architecture.config
    fields: dict[str, Any] = {"task": "other", "max_length": _max_length(architecture, module, tokenizer, pipeline)}
    fields |= {"truncation_side": getattr(tokenizer, "truncation_side", "right"), **pipeline.settings}
    template = getattr(tokenizer, "chat_template", None)
    if architecture.kind == "decoder":
        special = getattr(tokenizer, "special_tokens_map", {})
        fields |= {
            "task": "generate",
            "chat_template": template.get("default") if isinstance(template, dict) else template,
            "special_tokens": {name: token for name, token in special.items() if isinstance(token, str)},
            "end_tokens": _end_tokens(config, tokenizer, pipeline),
        }
    elif pipeline.embeds:
        fields |= {"task": "embed", "output": "last_hidden_state"}
    elif architecture.name.endswith("ForSequenceClassification") and config.num_labels > 1:
        fields["task"] = "classify"
    elif template and not pipeline.settings:
        pass  # sentence-transformers would put each text into the chat template
    elif architecture.name.endswith("ForSequenceClassification"):
        function = (
            pipeline.activation
            or getattr(config, "sentence_transformers", {}).get("activation_fn")
            or getattr(config, "sbert_ce_default_activation_function", None)
            or "torch.nn.Sigmoid"
        )
        if (activation := activation_of(function)) is None:
            refusal.add(f"Its scores pass through {function}", "Save it with a sigmoid or the identity instead.")
        fields |= {"task": "rerank", "activation": activation or "identity"}
    elif architecture.kind == "text" and module.base_model is module:
        fields |= {"task": "embed", "output": "last_hidden_state", "pooling": ("mean",)}
    return TextSettings(**fields)


def _max_length(architecture: Architecture, module: Any, tokenizer: Any, pipeline: Pipeline) -> int | None:
    positions = getattr(architecture.config.get_text_config(), "max_position_embeddings", None) or -1
    positions = positions if positions > 0 else _UNLIMITED
    if architecture.kind == "decoder":
        return positions if positions < _UNLIMITED else None
    asked = getattr(tokenizer, "model_max_length", _UNLIMITED)
    table: Any = getattr(getattr(module.base_model, "embeddings", None), "position_embeddings", None)
    if getattr(table, "padding_idx", None) is not None:
        positions = table.num_embeddings - table.padding_idx - 1  # RoBERTa's positions start after that row
    elif table is None and "model_max_length" in pipeline.tokenizer_options:
        positions = _UNLIMITED  # rotary and relative positions go on, and sentence-transformers lets them
    return int(limit) if (limit := min(asked, positions)) < _UNLIMITED else None


def _end_tokens(config: Any, tokenizer: Any, pipeline: Pipeline) -> tuple[int, ...]:
    for ends in (
        pipeline.transformer.json("generation_config.json").get("eos_token_id"),
        getattr(config.get_text_config(), "eos_token_id", None),
        getattr(tokenizer, "eos_token_id", None),
    ):
        if ends is not None:
            return tuple(ends) if isinstance(ends, list) else (ends,)
    return ()
