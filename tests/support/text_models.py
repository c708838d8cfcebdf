"""Small tokenizers of each family, and models of text that need no PyTorch, with NumPy's answers."""

import codecs
import contextlib
import functools
import io

import numpy as np
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

import tensorbroker as tb
from support.models import parsed
from tensorbroker._models.model import Model
from tensorbroker._models.text import TextSettings, tokenizer_weights
from tensorbroker._programs.publishing import hold

with contextlib.redirect_stdout(io.StringIO()):
    import this

PROSE = codecs.decode(this.s, "rot13")
LINES = [line for line in PROSE.splitlines() if line]
FAMILIES = ("wordpiece", "bytes", "unigram")
TABLE = np.random.default_rng(0).normal(size=(400, 24)).astype("float32")
_SPECIAL = ["[UNK]", "[CLS]", "[SEP]"]
_GRAPHS = {
    "embed": "(float[N,L,24] y) { x = Gather(table, input_ids) k = Gather(table, token_type_ids) y = Mul(x, k) }",
    "rerank": """(float[N,1] y) { x = Gather(column, input_ids) k = Gather(column, token_type_ids) p = Mul(x, k)
        y = ReduceMean<axes=[1], keepdims=0>(p) }""",
}


@functools.cache
def tokenizer_json(family):
    """As BERT's, GPT-2's and XLM-R's are made. The second adds no token of its own."""
    options = {"vocab_size": len(TABLE), "special_tokens": _SPECIAL, "show_progress": False}
    if family == "wordpiece":
        made, trainer = Tokenizer(models.WordPiece(unk_token="[UNK]")), trainers.WordPieceTrainer(**options)
        made.normalizer, made.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
        made.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    elif family == "bytes":
        made = Tokenizer(models.BPE())
        trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), **options)
        made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    else:
        made, trainer = Tokenizer(models.Unigram()), trainers.UnigramTrainer(unk_token="[UNK]", **options)
        made.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
        made.post_processor = processors.RobertaProcessing(("[SEP]", 2), ("[CLS]", 1))
    made.train_from_iterator(LINES, trainer)
    made.enable_padding(length=50)  # as many a repository's file has it
    return made.to_str()


def tokenizer(family="wordpiece", max_length=40, side="right"):
    made = Tokenizer.from_str(tokenizer_json(family))
    made.no_padding()
    made.enable_truncation(max_length, direction=side)
    return made


def text_model(task="embed", family="wordpiece", **settings):
    graph = f"g (int64[N,L] input_ids, int64[N,L] token_type_ids) => {_GRAPHS[task]}"
    plain = tb.onnx.load(parsed(graph, table=TABLE, column=TABLE[:, :1].copy()))
    usual = {"pooling": ("weightedmean",)} if task == "embed" else {"activation": "sigmoid"}
    text = TextSettings(task=task, **{"max_length": 40} | usual | settings).plain()
    weights = {**plain._weights, **hold(plain._device._owner, tokenizer_weights(tokenizer_json(family)))}
    return Model(plain._blueprint.graph._replace(text=text), weights, plain._device)


def embeddings(texts, family="wordpiece"):
    rows = [TABLE[each.ids] * TABLE[each.type_ids] for each in tokenizer(family).encode_batch(texts)]
    return np.array([np.average(x, 0, np.arange(1, len(x) + 1)) for x in rows], "float32")


def scores(query, texts):
    pairs = tokenizer().encode_batch([(query, text) for text in texts])
    return 1 / (1 + np.exp([-np.mean(TABLE[each.ids, 0] * TABLE[each.type_ids, 0]) for each in pairs]))
