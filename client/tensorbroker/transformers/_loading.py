"""From a repository to a checked model on the pool."""

from collections.abc import Mapping
from typing import NamedTuple

from tensorbroker._client import Device, session_for
from tensorbroker._models.model import Model
from tensorbroker._models.text import TextSettings, tokenizer_weights
from tensorbroker._programs.progress import progress
from tensorbroker._programs.publishing import hold
from tensorbroker.transformers import _check, _checkpoint, _text
from tensorbroker.transformers._architecture import Architecture, architecture_of
from tensorbroker.transformers._checkpoint import Weight
from tensorbroker.transformers._exporting import attempts, export
from tensorbroker.transformers._keys import weights_for
from tensorbroker.transformers._refusal import IN_PYTORCH, Refusal, cause, listed
from tensorbroker.transformers._repository import Repository
from tensorbroker.transformers._samples import Samples, samples_for
from tensorbroker.transformers._sentence import pipeline_of
from tensorbroker.transformers._staging import staged
from tensorbroker_protocol.errors import Unsupported
from tensorbroker_protocol.ops.dtypes import Array


class _Parts(NamedTuple):
    architecture: Architecture
    weights: Mapping[str, Weight]
    samples: Samples
    text: TextSettings | None
    for_text: dict[str, Array]  # what tb.text reads besides the graph's weights


def load_from(repository: Repository, device: Device | None, precision: str | None) -> Model:
    device, refusal = Device(session_for(device)), Refusal(repository.name)
    parts = _read(repository, refusal)
    for attention, samples in attempts(parts.architecture, parts.samples):
        if isinstance(model := _converted(parts._replace(samples=samples), attention, device), Model):
            break
    if not isinstance(model, Model):
        if kinds := parts.architecture.recurrent_layers:
            refusal.add(
                f"It has layers with a recurrent state ({listed(kinds)})", "Choose a model of attention alone."
            )
        refusal.add(model, IN_PYTORCH)
        raise refusal.error()
    if (precision := precision or _checkpoint.precision_of(parts.weights)) != "highest":
        model = Model(model._blueprint.graph._replace(precision=precision), model._weights, device)
    if precision == "float16" and _check.overflows(model, parts.samples.alone):
        refusal.add("Its values overflow float16", 'Load it with precision="bfloat16" or "highest".')
        raise refusal.error()
    return model


def _converted(parts: _Parts, attention: str, device: Device) -> Model | str:
    """A model in float32 that has passed the check, or else what went wrong."""
    architecture, weights, samples, text, for_text = parts
    try:
        with progress(f"exporting {architecture.name}"):
            graph, arrays = export(architecture, attention, weights, samples)
    except Unsupported as error:
        # Its own remedy is for the author of a module.
        why = cause(error.__cause__) if error.__cause__ else ". ".join(str(error).split(". ")[:2])
        return f"Its {architecture.name} cannot be converted: {why}"
    with _check.computing_cases(architecture, weights, samples) as cases:
        held = hold(session_for(device), arrays | for_text)
        model = Model(graph._replace(text=None if text is None else text.plain()), held, device)
        with progress(f"checking {architecture.name} against transformers"):
            if (failure := cases.exception()) is not None:
                return f"It cannot be checked, since transformers fails on a small input: {cause(failure)}"
            difference = _check.difference(model, cases.result())
    return model if difference is None else f"On a small input, {difference}"


def _read(repository: Repository, refusal: Refusal) -> _Parts:
    """Goes on after a problem for as long as it can, but downloads no weights for a model that will be refused."""
    pipeline = pipeline_of(repository, refusal)
    repository, architecture, tokenizer = pipeline.transformer, None, None
    config = repository.json("config.json")
    files = _checkpoint.files_of(repository, refusal, config.get("transformers_weights"))
    if "config.json" in repository.names():
        with staged(repository) as folder:
            if architecture := architecture_of(config, folder, pipeline.embeds, refusal):
                tokenizer = _text.tokenizer_of(folder, pipeline, refusal)
    elif (inner := repository.folders_with("config.json")) and not pipeline.settings:
        raise FileNotFoundError(f"{repository.name} has no config.json. Name one of its folders: {listed(inner)}.")
    elif not repository.names():
        raise FileNotFoundError(f"{repository.name} has no config.json, nor any other file")
    else:
        refusal.add(f"{repository.name} has no config.json", "Save the model with `save_pretrained`.")
    if architecture is None or not files or (refusal.reasons and not all(map(repository.is_downloaded, files))):
        raise refusal.error()
    try:
        module = architecture.on_meta()
    except Exception as error:
        refusal.add(f"transformers cannot build it: {cause(error)}", "Check its config.json.")
        raise refusal.error() from error
    weights = weights_for(module, _checkpoint.read(repository, files), refusal)
    has_text = architecture.kind != "image"
    text = _text.settings_of(architecture, module, tokenizer, pipeline, refusal) if has_text else None
    if refusal.reasons:
        raise refusal.error()
    for_text = dict(pipeline.weights)
    if hasattr(tokenizer, "backend_tokenizer"):
        for_text |= tokenizer_weights(_text.tokenizer_json(tokenizer, pipeline))
    samples = samples_for(architecture, tokenizer, repository.json("preprocessor_config.json"))
    return _Parts(architecture, weights, samples, text, for_text)
