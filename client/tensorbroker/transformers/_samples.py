"""A model's inputs: their names, the sizes that vary, and small seeded values to export and to check it with."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tensorbroker.transformers._architecture import Architecture
from tensorbroker_protocol.ops.dtypes import Array

_LENGTH, _SKIPPED = 11, 2
_USUAL_SIDE = 224


class Samples(NamedTuple):
    batch: dict[str, Array]  # of two texts, of which the second is padded, or of two images
    alone: dict[str, Array]  # one shorter text, or one image
    axes: dict[str, dict[int, Any]]  # the sizes that vary, as `dynamic_shapes` has them


def samples_for(architecture: Architecture, tokenizer: Any, preprocessor: Mapping[str, Any]) -> Samples:
    random, samples = np.random.default_rng(0), Samples({}, {}, {})
    if architecture.kind != "image":
        for name, value in _texts(architecture, tokenizer, random).items():
            samples.batch[name], samples.alone[name] = value, value[1:, : _shorter(value.shape[1])].copy()
            samples.axes[name] = {0: "batch", 1: "length"}
    if architecture.kind in ("image", "text and image"):
        count, name = (2, "batch") if architecture.kind == "image" else (3, "images")
        images = random.standard_normal((count, *_image_shape(architecture.config, preprocessor)), "float32")
        samples.batch["pixel_values"], samples.alone["pixel_values"] = images, images[1:2]
        samples.axes["pixel_values"] = {0: name}
    return samples


def _shorter(length: int) -> int:
    return length // 2 + 1


def _texts(architecture: Architecture, tokenizer: Any, random: np.random.Generator) -> dict[str, Array]:
    config = architecture.config.get_text_config()
    padding, room = getattr(config, "pad_token_id", None), getattr(config, "max_position_embeddings", None) or 0
    length = min(_LENGTH, room - _SKIPPED) if room > 2 * _SKIPPED else _LENGTH
    shorter = _shorter(length)
    ids = random.choice(np.setdiff1d(np.arange(config.vocab_size), [padding or 0]), (2, length)).astype("int64")
    positions = np.tile(np.arange(length, dtype="int64"), (2, 1))
    if architecture.kind == "decoder":
        # Rotary positions only show in their differences, so one row skips some.
        positions[0, shorter:] += _SKIPPED
        return {"input_ids": ids, "position_ids": positions}
    mask = (positions < [[length], [shorter]]).astype("int64")
    ids[mask == 0] = padding if padding in range(config.vocab_size) else 0
    # They are what the tokenizer gives, so that its result can be passed on as it is.
    kinds = getattr(config, "type_vocab_size", 0) or 0
    names = getattr(tokenizer, "model_input_names", ["attention_mask", *["token_type_ids"] * (kinds > 1)])
    texts = {"input_ids": ids}
    if architecture.kind == "text" or "attention_mask" in names:
        texts["attention_mask"] = mask
    if "token_type_ids" in names:
        texts["token_type_ids"] = mask * (positions >= shorter // 2) * (kinds > 1)
    return texts


def _image_shape(config: Any, preprocessor: Mapping[str, Any]) -> tuple[int, ...]:
    """That which the repository's image processor gives."""
    config = getattr(config, "vision_config", config)
    size = preprocessor.get("crop_size") if preprocessor.get("do_center_crop", True) else None
    size = size or preprocessor.get("size") or getattr(config, "image_size", None) or _USUAL_SIDE
    if isinstance(size, dict):
        side = size.get("shortest_edge", _USUAL_SIDE)
        size = (size.get("height", side), size.get("width", side))
    return (getattr(config, "num_channels", 3), *(size if isinstance(size, list | tuple) else (size, size)))
