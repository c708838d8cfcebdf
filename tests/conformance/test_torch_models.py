"""transformers' models at a tiny size, through `tb.torch.load`."""

from collections import Counter

import pytest

import tensorbroker as tb
from tensorbroker_protocol.ops.graph import parse_template

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from support.modules import agrees, loaded  # noqa: E402

SMALL = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = SMALL | {"num_key_value_heads": 2, "vocab_size": 99, "pad_token_id": 0, "local_attention": 8}
TEXT |= {"max_position_embeddings": 40, "bos_token_id": 1, "eos_token_id": 2, "cls_token_id": 1, "sep_token_id": 2}
IMAGE = SMALL | {"image_size": 32, "patch_size": 8}
WAVES = {"conv_dim": (8, 8), "conv_stride": (5, 2), "conv_kernel": (10, 3), "num_conv_pos_embeddings": 8}
# Each one's settings, its example's shape, and other shapes.
OTHERS = {
    "resnet": ({"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}, (2, 3, 32, 32), (1, 3, 45, 38)),
    "vit": (IMAGE, (2, 3, 32, 32), (1, 3, 32, 32)),
    "dinov2": (IMAGE, (2, 3, 40, 48), (3, 3, 24, 64)),
    "wav2vec2": (SMALL | WAVES, (2, 400), (1, 731)),
    "whisper": ({"d_model": 24, "encoder_layers": 2, "max_source_positions": 20}, (2, 80, 40), (3, 80, 40)),
}


def built(name, settings, attention=None):
    torch.manual_seed(0)
    known = transformers.AutoConfig.for_model(name)
    config = transformers.AutoConfig.for_model(
        name, **{key: x for key, x in settings.items() if hasattr(known, key)}
    )
    return transformers.AutoModel.from_config(config, attn_implementation=attention)


def texts(count, length):
    mask = torch.arange(length) <= torch.randint(length, (count, 1))
    return {"input_ids": torch.randint(3, 99, (count, length)), "attention_mask": mask.long()}


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("name", ["bert", "roberta", "modernbert", "distilbert", "llama"])
def test_a_model_of_text_keeps_its_layers_and_its_names_and_runs_packed(cpu, long, name, attention):
    if not long and (name, attention) not in (("bert", "sdpa"), ("llama", "eager")):
        pytest.skip("--long runs it")
    module, free = built(name, TEXT, attention), {0: "batch", 1: "length"}
    example = texts(2, 9) | ({"use_cache": False} if name in ("bert", "llama") else {})
    module.config.use_cache = False
    model = tb.torch.load(module, example, {"input_ids": free, "attention_mask": free})
    assert model.outputs[0] == ("last_hidden_state", "float32", ("batch", "length", 32))
    assert [port.name for port in model.outputs] == list(module(**texts(2, 9)))
    for shape in ((3, 13), (1, 38), (5, 2), (2, 1), (1, 1)):
        agrees(model, module, **texts(*shape))
    assert (cpu.stats().packed_calls, cpu.stats().unpacked) == (3, {})
    result = model(texts(3, 13))
    call = (result[0] if type(result) is tuple else result)._node.payload
    ops = Counter(entry.op for entry in parse_template(call.program.structure).entries)
    assert (ops["attention"], ops["softmax"], ops["normalise"], ops["sqrt"]) == (2, 0, 5, 0)


def test_a_window_over_a_mask_that_is_read_as_numbers_and_as_bools_runs_packed(client):
    """transformers 4 spells ModernBERT's mask so."""

    def attend(x, mask):
        hidden, places, least = 1.0 - mask[:, None].float(), torch.arange(x.shape[1]), torch.finfo().min
        bias = hidden.masked_fill(hidden.bool(), least).masked_fill((places - places[:, None]).abs() > 2, least)
        return torch.nn.functional.scaled_dot_product_attention(x, x, x, bias)

    model, module = loaded(attend, torch.rand(2, 9, 8), texts(2, 9)["attention_mask"], free=(0, 1))
    agrees(model, module, torch.rand(3, 12, 8), texts(3, 12)["attention_mask"])
    assert (client.stats().packed_calls, client.stats().unpacked) == (1, {})
    agrees(model, module, torch.rand(3, 12, 8), torch.randint(3, (3, 12)))


def test_the_longest_text_passes_and_a_longer_one_is_an_error(cpu):
    class Writing(transformers.BertModel):
        def forward(self, input_ids):
            return super().forward(input_ids)[0].clone().mul_(2)

    module = Writing(built("bert", TEXT | {"num_hidden_layers": 1}).config)
    model = tb.torch.load(module, torch.ones(1, 9, dtype=torch.int64), ({1: "length"},))
    agrees(model, module, texts(1, 40)["input_ids"])
    with pytest.raises(ValueError, match=r"only if input_ids.shape\[1\] <= 40\."):
        model(texts(1, 41)["input_ids"])


def test_a_decoder_that_returns_its_cache_is_told_what_to_do(cpu):
    with pytest.raises(tb.Unsupported, match="use_cache=False"):
        tb.torch.load(built("llama", TEXT | {"num_hidden_layers": 1}), texts(2, 9))


@pytest.mark.parametrize("name", OTHERS)
def test_a_model_of_images_or_speech_gives_its_own_answers(pool, backend, long, name):
    if not long and name != "resnet":
        pytest.skip("--long runs it")
    settings, first, other = OTHERS[name]
    module = built(name, settings)
    module = module.encoder if name == "whisper" else module
    free = {axis: f"n{axis}" for axis in range(len(first)) if first[axis] != other[axis]}
    with tb.connect(pool.address, backend=backend):
        model = tb.torch.load(module, torch.rand(first), (free,))
        for shape in (first, other):
            agrees(model, module, torch.rand(shape), tolerance=1e-4)
