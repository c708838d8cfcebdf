"""Models that compute beside one another, and beside array work: on a card if there is one, and on a stand-in."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tensorbroker as tb
from support.arrays import same
from support.cards import stand_in_card
from support.crowd import clients
from support.decoders import decoder, greedy
from support.pools import ServedPool, run_python, until, with_startup
from support.rig import Rig

torch = pytest.importorskip("torch")
on_a_card = pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a CUDA card")
NOTE_OVERLAPS = (
    "; from support import cuda_on_cpu"
    "; cuda_on_cpu.on_overlap = lambda kind: open(f'{os.path.dirname(__file__)}/beside {kind}', 'w').close()"
)
WIDTH, CALLS = 64, 100


def call_a_model(number, client):
    """Its weights permute, and its inputs are small integers, so even float16 gives exact results."""
    rng = np.random.default_rng(number // 2)
    layers = [np.eye(WIDTH, dtype="float32")[rng.permutation(WIDTH)] for _ in range(2)]
    first, second = (tb.publish(f"{number} {n}", layer, device=client.device) for n, layer in enumerate(layers))
    model = tb.compile(lambda x: (x @ first + 1) @ second, precision="float16")
    for x in np.random.default_rng(number).integers(100, size=(CALLS, 8, WIDTH)).astype("float32"):
        same(model(x), (x @ layers[0] + 1) @ layers[1])


def do_array_work(client, done):
    """Now and then it runs out of memory, which takes the models' graphs and their weights' forms away."""
    x, steps = tb.zeros(2**14, device=client.device), 0
    while not done.is_set():
        steps += 1
        same((x := x + 1)[-3:], np.full(3, steps, "float32"))
        if steps % 8 == 0:
            with pytest.raises(tb.OutOfMemory):
                hog(client)


def hog(client):
    """More than the stand-in gives at once, and on a card more than the limit."""
    return (
        (tb.arange(2**25 if client.worker.adapter == "stand-in" else 2**29, device=client.device) * 3).max().numpy()
    )


@pytest.mark.parametrize("is_real", [False, pytest.param(True, marks=on_a_card)])
def test_more_models_than_streams_and_array_work_each_get_their_own_results(folder, is_real):
    env = {} if is_real else with_startup(folder, "tensorbroker_worker", stand_in_card() + NOTE_OVERLAPS)
    pool, done = (
        ServedPool(folder, "--engine", "torch", "--cpu-workers", "0", "--memory-limit", "2GiB", env=env),
        threading.Event(),
    )
    try:
        with (
            clients(pool.address, 9, backend="gpu", host_threshold=0, recover=False) as crowd,
            ThreadPoolExecutor(9) as threads,
        ):
            arrays = threads.submit(do_array_work, crowd[-1], done)
            try:
                list(threads.map(call_a_model, range(8), crowd))
            finally:
                done.set()
            arrays.result()
    finally:
        pool.close()
    assert is_real or sorted(path.name for path in Path(folder).glob("beside *")) == [
        "beside arrays",
        "beside models",
    ]


@on_a_card
def test_a_model_is_answered_while_the_main_stream_and_another_models_are_busy():
    from support.card_layer import Layer, hold_up

    rig = Rig("torch")
    first, second = Layer(rig, 2), Layer(rig, 3)
    hold_up(rig.device.main.stream), hold_up(first.stream)
    second.check(3)
    assert not (rig.device.main.stream.query() or first.stream.query())
    torch.cuda.synchronize()


def drive(is_real, *functions):
    """Call these of `card_layer`, in a process of their own."""
    run_python(f"""
    sys.path.append({str(Path(__file__).parents[1])!r})
    {"" if is_real else stand_in_card()}
    from support import card_layer
    {"; ".join(f"card_layer.{function}()" for function in functions)}
    """)


@pytest.mark.parametrize("is_real", [False, pytest.param(True, marks=on_a_card)])
def test_a_weights_memory_changes_hands_only_between_the_runs_that_read_it(is_real):
    drive(is_real, "change_hands_while_in_flight", "replace_a_weight_in_place", "make_a_form_in_the_graph")


@pytest.mark.parametrize("is_real", [False, pytest.param(True, marks=on_a_card)])
def test_runs_whose_copies_overlap_kernels_keep_their_own_inputs_results_and_faults(is_real):
    drive(is_real, "overlap_copies_and_kernels")


@pytest.mark.parametrize("is_real", [False, pytest.param(True, marks=on_a_card)])
def test_a_graph_is_captured_once_for_a_model_and_serves_a_state_at_any_addresses(is_real):
    drive(is_real, "run_during_a_capture", "step_a_state_that_keeps_moving")


@pytest.mark.parametrize("is_real", [False, pytest.param(True, marks=on_a_card)])
def test_graphs_stay_right_when_a_weight_moves_or_a_cache_is_resized(is_real):
    drive(is_real, "move_a_weight_into_a_join", "resize_a_cache_under_its_graph")


NOTE_WHOLE_STEPS = (
    "; from tensorbroker_worker.scheduling.sequences.steps import Steps; usual = Steps._submit"
    "; Steps._submit = lambda self, job, part, *more:"
    " (part is self._whole and open(__file__ + '.whole', 'w').close(), usual(self, job, part, *more))[1]"
)


@pytest.mark.parametrize("is_real", [False, pytest.param(True, marks=on_a_card)])
def test_a_decoder_beside_busy_models_takes_whole_steps_and_gives_the_same_tokens(folder, is_real):
    env = with_startup(folder, "tensorbroker_worker", ("pass" if is_real else stand_in_card()) + NOTE_WHOLE_STEPS)
    pool, source = ServedPool(folder, "--engine", "torch", "--cpu-workers", "0", env=env), decoder()
    options, noted = [{}, {"temperature": 0.9, "seed": 1}, {"top_k": 5, "temperature": 2, "seed": 2}], Path(folder)

    async def together(model):
        async def stream(number):
            return [x async for x in tb.generate_async(model, [5, 17 + number], 12, **options[number])]

        return await asyncio.gather(*map(stream, range(len(options))))

    try:
        with clients(pool.address, 3, backend="gpu", host_threshold=0) as crowd, ThreadPoolExecutor(2) as threads:
            model = tb.onnx.load(source, device=crowd[2].device)
            expected = asyncio.run(together(model))
            assert expected[0] == greedy(source, [5, 17], 12)
            assert not any(noted.glob("*.whole"))
            calling = [threads.submit(call_a_model, number, crowd[number]) for number in range(2)]
            while not all(calls.done() for calls in calling):
                assert asyncio.run(together(model)) == expected
            for calls in calling:
                calls.result()
            # Its plan was asked for while they were busy, and may have taken longer than they did.
            until(lambda: asyncio.run(together(model)) != expected or any(noted.glob("*.whole")))
            assert asyncio.run(together(model)) == expected
    finally:
        pool.close()
