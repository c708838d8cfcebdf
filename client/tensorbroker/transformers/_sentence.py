"""sentence-transformers' files: where the transformer is, and what is done to its output."""

from collections.abc import Mapping
from typing import Any, NamedTuple, get_args

from tensorbroker._models.text import Activation, Dense, Pooling
from tensorbroker.transformers import _checkpoint
from tensorbroker.transformers._refusal import Refusal, listed
from tensorbroker.transformers._repository import Repository
from tensorbroker_protocol.ops.dtypes import Array

_WITH_COMPILE = "Load it with sentence-transformers, and call `model.compile(backend='tensorbroker')`."
_FAMILIES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
# Older releases have a flag for each, and join the results in this order.
_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_OUTPUTS = {"feature-extraction": "last_hidden_state", "sequence-classification": "logits"}
_OPTIONS = ("processing_kwargs", "query_length", "document_length", "query_expansion", "tokenizer_name_or_path")
_ARGUMENTS = ("model_args", "model_kwargs", "config_args", "config_kwargs")
_HARMLESS_ARGUMENTS = {"trust_remote_code", "dtype", "torch_dtype", "attn_implementation", "use_cache"}
_TOKENIZER_ARGUMENTS = ("model_max_length", "truncation_side", "padding_side", "do_lower_case", "add_eos_token")


class Pipeline(NamedTuple):
    """A folder that is transformers' alone has only `transformer`."""

    transformer: Repository
    embeds: bool = False
    lowers: bool = False
    tokenizer_options: Mapping[str, Any] = {}
    settings: Mapping[str, Any] = {}  # fields of TextSettings
    activation: str | None = None  # of scores, as the path of its class
    weights: Mapping[str, Array] = {}


def pipeline_of(repository: Repository, refusal: Refusal) -> Pipeline:
    modules = repository.json("modules.json", list)
    if not modules:
        return Pipeline(repository)
    if not all(
        isinstance(x, dict) and all(isinstance(x.get(key), str) for key in ("type", "path")) for x in modules
    ):
        raise ValueError(f'each module in {repository.name}/modules.json needs a "type" and a "path"')
    if own := [x["type"] for x in modules if not x["type"].startswith("sentence_transformers.")]:
        refusal.add(f"It needs remote code ({listed(own)}), and no repository's code is ever run", _WITH_COMPILE)
    steps = [(x["type"].rpartition(".")[2], x["path"]) for x in modules if x["type"] not in own]
    head, pipeline = _Head(repository, refusal), Pipeline(repository, embeds=True)
    if steps and steps[0][0] == "Transformer":
        pipeline = _transformer(repository.within(steps.pop(0)[1]), head.lacking)
    for kind, path in steps:
        head.add(kind, path)
    overall = repository.json("config_sentence_transformers.json")
    if overall.get("model_type", "CrossEncoder") not in ("SentenceTransformer", "CrossEncoder"):
        head.lacking.append(f"a {overall['model_type']}")
    if pipeline.embeds != ("pooling" in head.settings) and not (head.lacking or own):
        head.lacking.append("an embedding with no Pooling" if pipeline.embeds else "a Pooling of scores")
    if head.lacking:
        refusal.add(f"Of sentence-transformers, it needs {listed(head.lacking)}", _WITH_COMPILE)
    settings = head.settings | {key: overall.get(key) for key in ("default_prompt_name", "truncate_dim")}
    settings["prompts"] = {name: text or "" for name, text in (overall.get("prompts") or {}).items()}
    return pipeline._replace(settings=settings, activation=overall.get("activation_fn"), weights=head.weights)


def activation_of(path: str) -> Activation | None:
    """From the path of a class, which is never imported."""
    known: dict[str, Activation] = {name: name for name in get_args(Activation)}
    return known.get(path.rpartition(".")[2].lower()) if path.startswith("torch.") else None


def _transformer(folder: Repository, lacking: list[str]) -> Pipeline:
    config: dict[str, Any] = next(filter(None, (folder.json(f"sentence_{x}_config.json") for x in _FAMILIES)), {})
    task = config.get("transformer_task", "feature-extraction")
    if task not in _OUTPUTS:
        lacking.append(f"the task {task}")
    for modality, way in (config.get("modality_config") or {}).items():
        is_plain = (way.get("method"), way.get("method_output_name")) == ("forward", _OUTPUTS.get(task))
        if modality != "text" or (task in _OUTPUTS and not is_plain):
            lacking.append(f"the modality {modality} through `{way.get('method')}`")
    options = dict(config.get("tokenizer_args") or config.get("processor_kwargs") or {})
    unread = [key for key in _OPTIONS if config.get(key)]
    unread += [key for group in _ARGUMENTS for key in config.get(group) or () if key not in _HARMLESS_ARGUMENTS]
    unread += [key for key in options if key not in (*_TOKENIZER_ARGUMENTS, *_HARMLESS_ARGUMENTS)]
    lacking += [f"the option {key}" for key in unread]
    options = {key: options[key] for key in _TOKENIZER_ARGUMENTS if key in options}
    if config.get("max_seq_length") is not None:
        options.setdefault("model_max_length", config["max_seq_length"])
    return Pipeline(folder, task == "feature-extraction", bool(config.get("do_lower_case")), options)


class _Head:
    """The modules that follow the transformer."""

    def __init__(self, repository: Repository, refusal: Refusal) -> None:
        self.settings: dict[str, Any] = {}
        self.weights: dict[str, Array] = {}
        self.lacking: list[str] = []
        self._repository, self._refusal = repository, refusal

    def add(self, kind: str, path: str) -> None:
        if kind not in ("Pooling", "Dense", "Normalize"):
            self.lacking += [] if kind == "Dropout" else [f"the module {kind}"]
            return
        folder = self._repository.within(path)
        config = folder.json("config.json")
        reads_and_writes = {config.get("module_input_name"), config.get("module_output_name")} - {None}
        if kind != "Normalize" and not config:
            self._refusal.add(f"{folder.name}/config.json is missing", "Copy the model with its subfolders.")
            self.settings.setdefault("pooling", ())
        elif kind == "Pooling":
            self._add_pooling(config)
        elif "pooling" not in self.settings or reads_and_writes - {"sentence_embedding"}:
            self.lacking.append(f"a {kind} that is not of the pooled embedding")
        elif kind == "Dense":
            self._add_dense(folder, config)
        else:
            self.settings["normalize"] = True

    def _add_pooling(self, config: Mapping[str, Any]) -> None:
        """It reads the tokens, so it replaces whatever came before it."""
        modes = config.get("pooling_mode") or [mode for flag, mode in _POOLING_FLAGS.items() if config.get(flag)]
        modes = (modes,) if isinstance(modes, str) else tuple(modes) or ("mean",)
        self.lacking += [f"the pooling {mode!r}" for mode in modes if mode not in get_args(Pooling)]
        self.settings = {"pooling": modes, "include_prompt": bool(config.get("include_prompt", True))}

    def _add_dense(self, folder: Repository, config: Mapping[str, Any]) -> None:
        function = config.get("activation_function", "torch.nn.Tanh")
        if (activation := activation_of(function)) is None:
            self.lacking.append(f"the activation {function}")
        rows, columns, use_residual = (
            config.get("out_features"),
            config.get("in_features"),
            bool(config.get("use_residual")),
        )
        shapes: dict[str, Any] = {"linear.weight": (rows, columns)}
        shapes |= {"linear.bias": (rows,)} if config.get("bias", True) else {}
        shapes |= {"residual.weight": (rows, columns)} if use_residual and rows != columns else {}
        earlier = self.settings.get("dense", ())
        keys = {name: f"dense.{len(earlier)}.{name}" for name in shapes}
        if files := _checkpoint.files_of(folder, self._refusal):
            saved = {
                name: x.array for name, x in _checkpoint.read(folder, files).items() if x.kind in _checkpoint.FLOATS
            }
            if wrong := [name for name, shape in shapes.items() if name not in saved or saved[name].shape != shape]:
                self._refusal.add(
                    f"{folder.name} lacks {listed(wrong)} of the shape in its config", "Save the model again."
                )
            self.weights |= {key: saved[name] for name, key in keys.items() if name in saved}
        layer = Dense(
            weight=keys["linear.weight"],
            bias=keys.get("linear.bias"),
            activation=activation or "identity",
            normalize_input=self.settings.pop("normalize", False),
            use_residual=use_residual,
            projection=keys.get("residual.weight"),
        )
        self.settings["dense"] = (*earlier, layer)
