"""Checkpoints of decoders generate transformers' own greedy texts, in float32."""

import tempfile
from functools import cache

import numpy as np
import pytest

import tensorbroker as tb

torch = pytest.importorskip("torch")

import transformers  # noqa: E402

from support.checkpoints import DECODERS, assert_agrees, inputs_for, refusal, saved  # noqa: E402
from support.texts_beside_a_peer import Peer, paged_form, prompts  # noqa: E402

BY_LENGTH = ["dynamic", "longrope"]  # whose rotary positions change after 16 tokens
TINY = [name for name in DECODERS if name not in BY_LENGTH]
USUAL = TINY[:16]
REAL = ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"]
EVERY = pytest.mark.parametrize("name", [*TINY, *[pytest.param(name, marks=pytest.mark.network) for name in REAL]])


@cache
def loaded(name):
    """transformers' module, and a peer that has our model of it. Each is exported once, for all of its tests."""
    if name in REAL:
        module = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        model = tb.transformers.load(f"hf://{name}", precision="highest")
    else:
        kind, options = DECODERS[name]
        with tempfile.TemporaryDirectory() as folder:
            module = saved(folder, kind, **{"max_position_embeddings": 96} | options)
            model = tb.transformers.load(folder)

    def logits_of(ids):
        with torch.no_grad():
            return module(torch.tensor([ids]), use_cache=False).logits[0].numpy()

    return module, Peer(model, logits_of, 1e-3 if name in REAL else 1e-4)


def skip_unless(condition):
    if not condition:
        pytest.skip("--long runs it")


@EVERY
def test_greedy_texts_are_transformers_own(long, pool, engine, backend, name):
    skip_unless(long or name == "Gemma2" or (engine == "numpy" and name in USUAL))
    with tb.connect(pool.address, backend=backend) as client:
        module, peer = loaded(name)
        model = peer.model()
        peer.check_alone_in_company_and_from_a_prefix(client, model)
        peer.check_after_being_set_aside(pool.address, backend)
        before = client.stats().packed_calls
        assert_agrees(model, module, inputs_for(model, 3, 23))
        stats, layers = client.stats(), paged_form(model).layers
        assert (client.engine, stats.recoveries) == (engine, 0)
    assert stats.packed_calls > before or name == "GPTNeo", stats.unpacked
    # GPT-2's embedding is larger than a binding of the software adapter.
    assert not stats.fallbacks or (backend, name) == ("software", "distilbert/distilgpt2"), stats.fallbacks
    if groups := getattr(module.config, "num_key_value_heads", None):
        assert {layer.page.shape[1] for layer in layers} == {groups}


@EVERY
def test_a_text_goes_on_after_its_worker_is_killed(long, engine, backend, serve, name):
    skip_unless(long or (name, engine) == ("Gemma2", "numpy"))
    with tb.connect(serve().address, backend=backend) as client:
        loaded(name)[1].check_across_a_killed_worker(client)


@pytest.mark.network
@pytest.mark.parametrize("name", REAL)
@pytest.mark.long_only
def test_a_model_of_the_hub_continues_a_text_as_generate_does(cpu, name):
    module, peer = loaded(name)
    ids = transformers.AutoTokenizer.from_pretrained(name)(
        "The capital of France is", return_tensors="pt"
    ).input_ids
    expected = module.generate(ids, max_new_tokens=40, do_sample=False)[0, ids.shape[1] :].tolist()
    assert list(tb.generate(peer.model(), ids.numpy(), 40)) == expected


@pytest.mark.parametrize("name", BY_LENGTH)
def test_rotary_positions_that_change_past_a_length_end_the_context_there(cpu, long, name):
    skip_unless(long or name == "longrope")
    module, peer = loaded(name)
    model = peer.model()
    peer.alone(model, *prompts(6), 10)
    peer.alone(model, *prompts(16), 1)
    assert len(list(tb.generate(model, *prompts(6), 30, eos_token_id=[]))) == 10
    with pytest.raises(ValueError, match=r"17 tokens.* 16"):
        tb.generate(model, *prompts(17))
    assert_agrees(model, module, inputs_for(model, 3, 23))


def test_a_hybrid_gives_logits_and_is_refused_by_name_when_it_would_generate(cpu, tmp_path):
    module = saved(tmp_path, "Lfm2ForCausalLM", num_hidden_layers=2, layer_types=["conv", "full_attention"])
    model = tb.transformers.load(tmp_path)
    assert_agrees(model, module, inputs_for(model, 1, 9))
    with pytest.raises(tb.Unsupported, match=r"hybrid.*convolutions"):
        next(tb.generate(model, np.arange(4, 9)))


@pytest.mark.parametrize(
    ("kind", "cause"),
    [("MixtralForCausalLM", "mixture of experts"), ("MambaForCausalLM", "recurrent state")],
)
def test_experts_and_state_are_refused_by_name(cpu, tmp_path, kind, cause):
    saved(tmp_path, kind)
    assert cause in refusal(tmp_path)
