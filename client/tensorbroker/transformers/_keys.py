"""From a checkpoint's keys to a module's, by transformers' own renamings, conversions and ties."""

import copy
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from tensorbroker.transformers._checkpoint import FLOATS, UNQUANTISED, Weight, spilled
from tensorbroker.transformers._refusal import Refusal, listed


def weights_for(module: Any, checkpoint: Mapping[str, Weight], refusal: Refusal) -> dict[str, Weight]:
    """By the keys of the module's `state_dict`. Tied ones are one object. A pooler that has none is removed."""
    state = module.state_dict()
    weights, unread = _renamed(module, state, checkpoint)
    _tie(module, weights)
    # Encoders are often trained without their pooler. transformers would give it random weights.
    if getattr(module, "pooler", None) is not None and not any(key.startswith("pooler.") for key in weights):
        module.pooler = None
        state = module.state_dict()
    optional = module._keys_to_ignore_on_load_missing or ()
    parameters = dict(module.named_parameters(remove_duplicate=False))
    missing = [
        key
        for key, value in state.items()
        if key not in weights
        and (key in parameters or (value.is_floating_point() and not any(re.search(p, key) for p in optional)))
    ]
    kinds = {key: weight.kind for key, weight in weights.items() if state[key].is_floating_point()}
    if narrow := {key: kind for key, kind in kinds.items() if kind not in FLOATS}:
        refusal.add(
            f"It has weights in {listed(sorted(set(narrow.values())))} ({listed(narrow)}), "
            "and only float32, float16 and bfloat16 are read",
            "Save it in float32." if set(narrow.values()) == {"F64"} else f"They are quantised. {UNQUANTISED}",
        )
    if missing:
        instead = f", and has the unknown {listed(unread)}" if unread else ""
        refusal.add(
            f"Its checkpoint lacks {listed(missing)}, which a {type(module).__name__} needs{instead}",
            'Check that "architectures" in config.json names the class that was saved, or save the model again.',
        )
    misfits = [
        f"{key} is {weight.array.shape} and should be {tuple(state[key].shape)}"
        for key, weight in weights.items()
        if key not in narrow and weight.array.shape != state[key].shape
    ]
    if misfits:
        refusal.add(f"Its weights do not fit its config: {listed(misfits)}", "Save both again from one model.")
    return weights


def _renamed(
    module: Any, state: Mapping[str, Any], checkpoint: Mapping[str, Weight]
) -> tuple[dict[str, Weight], list[str]]:
    """Also gives the checkpoint's keys that the module has no place for."""
    transforms, prefix = get_model_conversion_mapping(module), module.base_model_prefix
    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    weights: dict[str, Weight] = {}
    conversions: dict[str, Any] = {}
    unread = []
    for key in sorted(checkpoint, key=dot_natural_key):
        target, pattern = rename_source_key(key, renamings, converters, prefix, state)
        if target not in state and key in state:
            target, pattern = rename_source_key(key, [], [], prefix, state)
        if target not in state:
            unread.append(key)
        elif pattern is None or checkpoint[key].kind not in FLOATS:
            weights.setdefault(target, checkpoint[key])
        else:
            conversion = conversions.setdefault(target, copy.deepcopy(by_pattern[pattern]))
            conversion.add_tensor(target, key, pattern, checkpoint[key].tensor)

    def converted() -> Iterator[tuple[str, torch.Tensor]]:
        for first, conversion in conversions.items():
            for key, value in conversion.convert(first, model=module, config=module.config).items():
                if key in state:
                    yield key, value[0] if isinstance(value, list) else value

    return weights | spilled(converted()), unread


def _tie(module: Any, weights: dict[str, Weight]) -> None:
    """Any one of a group may have been saved. Those that were saved stay as they are, as in transformers."""
    groups: dict[str, list[str]] = {}
    for target, source in module.all_tied_weights_keys.items():
        groups.setdefault(source, [source]).append(target)
    for group in groups.values():
        if saved := [weights[key] for key in group if key in weights]:
            weights.update({key: saved[0] for key in group if key not in weights})
