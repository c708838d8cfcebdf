"""Decoders whose logits are given, whatever their prompts, and such a decoder that takes texts."""

import numpy as np
import onnx
from onnx import helper, numpy_helper
from tokenizers import decoders

import tensorbroker as tb
from support import text_models
from support.decoders import DEPTH, HEADS, POSITIONS, decoder
from tensorbroker._models.model import Model
from tensorbroker._models.text import TextSettings, tokenizer_weights
from tensorbroker._programs.publishing import hold


def scripted(logits, context=POSITIONS):
    """With one row of logits for all positions, or one for each."""
    source, logits = decoder(), np.asarray(logits, "float32")
    vocabulary, graph = logits.shape[-1], source.graph
    tables = {"words": np.ones((vocabulary, HEADS * DEPTH)), "head": np.zeros((HEADS * DEPTH, vocabulary))}
    tables["steps"] = np.ones((context, HEADS * DEPTH))
    for weight in graph.initializer:
        if weight.name in tables:
            weight.CopyFrom(numpy_helper.from_array(tables[weight.name].astype("float32"), weight.name))
    graph.initializer.append(numpy_helper.from_array(np.broadcast_to(logits, (context, vocabulary)), "script"))
    graph.output[0].type.tensor_type.shape.dim[2].dim_value = vocabulary
    graph.node[-1].output[0] = "zeros"
    graph.node.append(helper.make_node("Gather", ["script", "position_ids"], ["lines"]))
    graph.node.append(helper.make_node("Add", ["zeros", "lines"], ["logits"]))
    return source


def without_pages(source):
    """The same logits, by an op that mixes tokens, so that no worker can generate from it."""
    graph = (copied := onnx.ModelProto.FromString(source.SerializeToString())).graph
    graph.node[-1].output[0] = "unchanged"
    graph.node.append(helper.make_node("CumSum", ["x0", "one"], ["running"]))
    graph.node.append(helper.make_node("ReduceMax", ["running", "axis_2"], ["largest"]))
    graph.node.append(helper.make_node("Mul", ["largest", "nought"], ["nothing"]))
    graph.node.append(helper.make_node("Add", ["unchanged", "nothing"], ["logits"]))
    return copied


def byte_level():
    """A tokenizer like GPT-2's."""
    (made := text_models.tokenizer("bytes", 10**6)).decoder = decoders.ByteLevel()
    return made


def speaker(tokenizer, ids, prompt_length=1, context=POSITIONS, **settings):
    """A model of text that says these tokens after a prompt of this length, and the last one from then on."""
    said = np.pad(ids, (prompt_length - 1, context - len(ids) - prompt_length + 1), "edge")
    plain = tb.onnx.load(scripted(30 * np.eye(tokenizer.get_vocab_size())[said], context))
    text = TextSettings(task="generate", **{"max_length": context} | settings).plain()
    weights = {**plain._weights, **hold(plain._device._owner, tokenizer_weights(tokenizer.to_str()))}
    return Model(plain._blueprint.graph._replace(text=text), weights, plain._device)
