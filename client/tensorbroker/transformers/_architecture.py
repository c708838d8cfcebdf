"""Which of transformers' classes a config asks for, and a module of that class that holds no weights."""

import copy
import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
import transformers
from transformers.models.auto import modeling_auto as auto

from tensorbroker.transformers._checkpoint import UNQUANTISED, Weight
from tensorbroker.transformers._refusal import IN_PYTORCH, Refusal, cause, listed

Kind = Literal["text", "decoder", "image", "text and image"]

_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_RECURRENT = {"conv", "hybrid", "linear_attention", "mamba"}
_IN_TWO_PARTS = (
    "Load it with transformers, call `compile(backend='tensorbroker', dynamic=True)` on the module and on its "
    "`get_encoder()`, and use its own `generate`."
)
_BY_HAND = "If you trust it, load it with transformers, and call `module.compile(backend='tensorbroker')`."


class Architecture(NamedTuple):
    module_class: Any
    config: Any
    kind: Kind

    @property
    def name(self) -> str:
        return str(self.module_class.__name__)

    @property
    def recurrent_layers(self) -> list[str]:
        """The kinds of its layers that mix tokens through a state, as Mamba's do."""
        kinds = getattr(self.config.get_text_config(), "layer_types", None) or ()
        return sorted(set(kinds) & _RECURRENT)

    def takes(self, argument: str) -> bool:
        return argument in inspect.signature(self.module_class.forward).parameters

    def on_meta(self, attention: str = "eager") -> Any:
        """In float32, which is the dtype of activations at any precision. Its buffers have their real values."""
        with torch.device("meta"):
            config = copy.deepcopy(self.config)
            module = self.module_class._from_config(config, dtype=torch.float32, attn_implementation=attention)
        # As `from_pretrained` does it. A buffer that is then left out shows as NaN in the check.
        for part in module.modules():
            for name, buffer in part.named_buffers(recurse=False):
                unset = torch.nan if buffer.is_floating_point() else 0
                setattr(part, name, torch.full_like(buffer, unset, device="cpu"))
        module.initialize_weights()
        return module.eval().requires_grad_(False)

    def hollow(self, weights: Mapping[str, Weight], attention: str = "eager") -> Any:
        """On the CPU, with a placeholder that takes no memory for each parameter.

        Left on the meta device, a module would make its own small constants there too, which have no values.
        """
        module = self.on_meta(attention)
        if any(key.startswith("pooler.") and key not in weights for key, _ in module.named_parameters()):
            module.pooler = None
        placeholders: dict[int, torch.Tensor] = {}
        for key, weight in weights.items():
            owner, _, name = key.rpartition(".")
            part = module.get_submodule(owner)
            if isinstance(present := getattr(part, name), torch.nn.Parameter):
                empty = torch.full((), torch.nan, dtype=torch.float32).expand(present.shape)
                placeholder = placeholders.setdefault(id(weight), torch.nn.Parameter(empty, requires_grad=False))
                setattr(part, name, placeholder)
            else:
                setattr(part, name, weight.tensor().to(present.dtype))
        return module


def architecture_of(raw: Mapping[str, Any], folder: Path, headless: bool, refusal: Refusal) -> Architecture | None:
    """`raw` is the content of the folder's config.json. `headless` asks for the base model, whatever was saved."""
    reasons = len(refusal.reasons)
    nested = [raw, *(value for key, value in raw.items() if key.endswith("_config") and isinstance(value, dict))]
    if ways := [way for part in nested if (way := part.get("quantization_config") or part.get("quantization"))]:
        method = ways[0].get("quant_method") if isinstance(ways[0], dict) else None
        refusal.add(f"Its weights are quantised{f' ({method})' if method else ''}", UNQUANTISED)
    saved = raw.get("architectures") or [None]
    name, model_type = saved[0] if isinstance(saved, list) else saved, raw.get("model_type")
    is_known = isinstance(model_type, str) and model_type in transformers.CONFIG_MAPPING
    module_class = _module_class(name)
    code = sorted({str(path) for part in nested for path in (part.get("auto_map") or {}).values()})
    own = [path for path in code if not (is_known and hasattr(transformers, path.rpartition(".")[2]))]
    # Many repositories still have the code of a class that transformers has since taken in.
    if own and not (is_known and module_class and any(path.endswith(f".{name}") for path in code)):
        refusal.add(f"It needs remote code ({listed(own)}), and no repository's code is ever run", _BY_HAND)
    elif model_type is None:
        refusal.add('Its config.json has no "model_type"', "Use `tb.torch.load` for a model of another library.")
    elif not is_known or (name and module_class is None and not headless):
        unknown = f"architecture {name}" if is_known else f"model type {model_type!r}"
        refusal.add(f"transformers {transformers.__version__} has no {unknown}", "Upgrade transformers.")
    config: Any = None
    if is_known:
        try:
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:
            refusal.add(f"transformers rejects its config.json with {cause(error)}", "Correct it.")
    is_encoder_alone = str(name).endswith("EncoderModel")
    if (raw.get("is_encoder_decoder") or getattr(config, "is_encoder_decoder", False)) and not is_encoder_alone:
        refusal.add(f"It is an encoder-decoder ({name or model_type})", _IN_TWO_PARTS)
    settings = nested if config is None else [*nested, config.get_text_config().to_dict()]
    if any(isinstance(count := part.get(key), int) and count > 1 for part in settings for key in _EXPERTS):
        refusal.add(f"It is a mixture of experts ({name or model_type})", "Choose a dense model.")
    if len(refusal.reasons) > reasons:
        return None
    if module_class is None or (headless and not is_encoder_alone):
        module_class = _module_class(auto.MODEL_MAPPING_NAMES.get(model_type))
    if module_class is None or (kind := _kind(module_class)) is None:
        what = getattr(module_class, "__name__", model_type)
        refusal.add(f"A {what} is not a text encoder, a classifier, a vision encoder or a decoder", IN_PYTORCH)
        return None
    # A config may ask for these, and for kernels, which are code from the hub.
    config.output_attentions = config.output_hidden_states = config.use_cache = False
    config.return_dict, config._experts_implementation = True, None
    return Architecture(module_class, config, kind)


def _module_class(name: Any) -> Any:
    found = getattr(transformers, str(name[0] if isinstance(name, tuple) else name), None)
    return found if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel) else None


def _kind(module_class: Any) -> Kind | None:
    name, arguments = module_class.__name__, inspect.signature(module_class.forward).parameters
    if name in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values():
        return "decoder"
    if name in auto.MODEL_FOR_ZERO_SHOT_IMAGE_CLASSIFICATION_MAPPING_NAMES.values():
        return "text and image"
    if ("input_ids" in arguments) == ("pixel_values" in arguments) or name.endswith("ForMultipleChoice"):
        return None
    return "text" if "input_ids" in arguments else "image"
