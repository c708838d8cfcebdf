import itertools
import os
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

import tensorbroker as tb
from support.arrays import same, sample
from support.models import parsed
from support.network import ready_at
from support.pools import COMMAND, command, end, output_of, run_python, start_python, until, usage
from tensorbroker_protocol.messages import objects
from tensorbroker_protocol.ops.dtypes import Spec


def stored(folder):
    return list(Path(folder, "pool.objects").glob("*.safetensors"))


@pytest.mark.long_only("on_torch", "on_wgpu")
def test_objects_outlive_their_publisher_and_the_pool(serve, backend):
    pool = serve()
    code = """
    tb.connect(sys.argv[1], backend="cpu")
    tb.publish("model", {"a": tb.arange(3) * 2, "more": {"b": np.eye(2, dtype=bool), "none": np.ones((0, 2))}})
    tb.publish("large", np.arange(3_000_000, dtype="int32"))
    """
    run_python(code, pool.address)
    command("stop", "--address", pool.address)
    pool.start()
    with tb.connect(pool.address, backend=backend) as client:
        assert tb.published() == ["large", "model"]
        model, large = tb.lookup("model"), tb.lookup("large")
        same(model["a"] + 1, [1, 3, 5])
        same(model["more"]["b"], np.eye(2, dtype=bool))
        same(model["more"]["none"], np.ones((0, 2)))
        assert int(large.sum()) == 3_000_000 * 2_999_999 // 2
        assert client.memory().bytes == 0


def test_a_handle_keeps_its_version_and_unused_content_is_deleted(serve, folder):
    with tb.connect(serve().address, backend="cpu"):
        old = tb.publish("w", sample(4))
        tb.publish("w", sample(4) + 1)
        same(tb.lookup("w"), sample(4) + 1)
        tb.unpublish("w")
        same(old * 2, sample(4) * 2)
        until(lambda: len(stored(folder)) == 1)
        del old
        until(lambda: not stored(folder))


def test_twelve_publishers_of_the_same_content_end_with_one_copy(serve, folder, wgsl_backend):
    pool = serve()
    code = """
    client = tb.connect(sys.argv[1], backend=sys.argv[2])
    print(client.worker.pid)
    input()
    w = tb.publish("same", np.ones(2**22, "float32"))
    print(float(w.sum()))
    sys.stdin.readline()
    """
    clients = [start_python(code, pool.address, wgsl_backend) for _ in range(12)]
    (worker,) = {int(client.stdout.readline()) for client in clients}
    for client in clients:
        print(file=client.stdin, flush=True)
    assert {float(client.stdout.readline()) for client in clients} == {2**22}
    until(lambda: tuple(usage(pool.address, worker))[1:3] == (2**24, 2**24))
    assert len(stored(folder)) == 1
    for client in clients:
        output_of(client)


def test_published_tensors_are_read_only(cpu):
    w = tb.publish("frozen", sample(4))
    for target in (w, w[:2]):
        with pytest.raises(ValueError, match="cannot write to a published tensor"):
            target += 1
    own = w.copy()
    own += 1
    same(tb.lookup("frozen"), sample(4))


def test_bad_names_and_values_are_refused_and_change_nothing(cpu):
    tb.publish("kept", sample(2))
    with pytest.raises(KeyError, match=r"nothing is published as 'kpet'.*'kept'"):
        tb.lookup("kpet")
    with pytest.raises(KeyError):
        tb.unpublish("kpet")
    with pytest.raises(ValueError, match="printable"):
        tb.publish("a\nb", sample(2))
    for value in ({"a": sample(2), "b": "text"}, {1: sample(2)}):
        with pytest.raises(TypeError):
            tb.publish("kept", value)
    same(tb.lookup("kept"), sample(2))


def test_damaged_content_is_reported_and_publishing_again_mends_it(serve, folder):
    with tb.connect(serve().address, backend="cpu"):
        w = tb.publish("w", np.ones(100, "float32"))
        (path,) = stored(folder)
        path.write_bytes(path.read_bytes()[:-1] + b"\0")
        with pytest.raises(ValueError, match=r"damaged.*publish it again"):
            w.numpy()
        same(tb.publish("w", np.ones(100, "float32")), np.ones(100, "float32"))


def flip(path, position):
    content = bytearray(path.read_bytes())
    content[position] ^= 1
    path.write_bytes(content)


def test_publishing_again_mends_damage_that_no_one_has_met(serve, folder):
    with tb.connect(serve("--no-gpu").address, backend="cpu"):
        for size, position in enumerate((0, 7, 12, 40, 90, -1), 100):
            before = set(stored(folder))
            tb.publish(f"w{size}", value := sample(size))
            (path,) = set(stored(folder)) - before
            flip(path, position)
            same(tb.publish(f"w{size}", value), value)


def test_starting_with_a_model_or_loading_it_mends_its_graph_and_weights(serve, folder):
    weights, x = sample((64, 64)), np.eye(64, dtype="float32")
    onnx.save(parsed("g (float[N,64] x) => (float[N,64] y) { y = MatMul(x, w) }", w=weights), f"{folder}/m.onnx")
    for flags in (["--model", f"m={folder}/m.onnx"], ["--model", f"m={folder}/m.onnx"], []):
        serving = [*COMMAND, "serve", "--no-gpu", "--address", f"ipc://{folder}/pool", *flags]
        with subprocess.Popen(serving, stdout=subprocess.PIPE, text=True) as pool:
            try:
                with tb.connect(ready_at(pool), backend="cpu"):
                    same((tb.lookup("m") if flags else tb.onnx.load(f"{folder}/m.onnx"))(x), weights)
            finally:
                end(pool)
        assert len(stored(folder)) == 2
        for path in stored(folder):
            flip(path, -1)


@pytest.mark.parametrize("pieces", [1, 9], ids=["within a tensor", "after a tensor"])
def test_an_interrupted_publishing_takes_no_room_from_the_next(serve, monkeypatch, pieces):
    def interrupted(link, request, frame=None, usual=objects.StoreLink._send):
        if isinstance(request, objects.Put) and next(sent) == pieces:
            raise KeyboardInterrupt
        return usual(link, request, frame)

    def model(seed):
        return {name: np.full(10 * 2**20, seed + n, "uint8") for n, name in enumerate("ab")}

    sent = itertools.count()
    monkeypatch.setattr(objects.StoreLink, "_send", interrupted)
    with tb.connect(serve("--no-gpu", "--store-limit", "25MiB").address, backend="cpu"):
        # An interactive session keeps the traceback.
        with pytest.raises(KeyboardInterrupt) as _kept:
            tb.publish("m", model(0))
        assert int(tb.publish("m", model(2))["b"].max()) == 3


def test_many_large_tensors_of_every_kind_arrive_whole_and_damage_to_any_piece_is_mended(serve, folder):
    arrays = {f"w{n}": sample((n * 250 + 1, 500), seed=n) for n in range(12)}
    arrays |= {"transposed": arrays["w9"].T, "again": arrays["w9"], "swapped": arrays["w8"].astype(">f4")}
    with tb.connect(serve("--no-gpu").address, backend="cpu"):
        tb.save(f"{folder}/saved", saved := {"a": arrays["w10"] + 1, "b": arrays["w11"] + 1})
        loaded = tb.load(f"{folder}/saved")
        tb.eval(loaded["a"] + 1)
        given = arrays | loaded | {"part": loaded["b"][1:], "computed": tb.asarray(arrays["w7"]) * 2}
        expected = arrays | saved | {"part": saved["b"][1:], "computed": arrays["w7"] * 2}
        tb.publish("m", given)
        for number, path in enumerate(stored(folder)):
            flip(path, path.stat().st_size * number // len(given))
        for name, tensor in tb.publish("m", given).items():
            same(tensor, expected[name].astype("float32"))
        assert not list(Path(folder).glob("pool.objects/*.partial"))


def test_a_program_publishes_as_it_exits(pool, cpu):
    code = """
    import atexit
    tb.connect(sys.argv[1], backend="cpu")
    atexit.register(tb.publish, "last", {name: np.full(2**20, ord(name)) for name in "ab"})
    """
    run_python(code, pool.address)
    assert [int(x.min()) for x in tb.lookup("last").values()] == [97, 98]
    tb.unpublish("last")


def test_half_of_an_upload_survives_a_sweep_and_goes_when_its_client_gives_up(serve, folder):
    data, claim = np.arange(8, dtype="uint8"), os.urandom(16)
    whole, given_up = (objects.digest_of(Spec("uint8", (8,)), data + n) for n in range(2))

    def put(digest, piece, offset):
        link._send(objects.Put(digest, "uint8", (8,), offset), piece)
        link._receive()

    with (
        tb.connect(serve("--no-gpu").address, backend="cpu"),
        objects.StoreLink(f"ipc://{folder}/pool.store", None) as link,
    ):
        tb.publish("swept", data + 2)
        link.ask(objects.Hold(b"client", (whole, given_up), claim))
        put(whole, data[:4], 0)
        put(given_up, data[:4] + 1, 0)
        tb.unpublish("swept")
        until(lambda: not stored(folder))
        put(whole, data[4:], 4)
        link.get(whole, Spec("uint8", (8,)), back := np.empty_like(data))
        assert back.tolist() == data.tolist()
        (partial,) = Path(folder).glob("pool.objects/*.partial")
        link.ask(objects.Hold(b"client", (whole,), claim))
        until(lambda: not partial.exists())
        for digest, piece, offset in ((given_up, data[4:] + 1, 4), (given_up, np.zeros(9, "uint8"), 0)):
            with pytest.raises(tb.Error, match="do not add up"):
                put(digest, piece, offset)


def test_unfinished_uploads_cannot_fill_the_disk_past_the_stores_limit(serve, folder):
    first, second, unheld = (letter * 64 for letter in "abc")

    def begin(digest, size):
        link._send(objects.Put(digest, "uint8", (size,), 0), np.zeros(size - 1, "uint8"))
        link._receive()

    serve("--no-gpu", "--store-limit", "1000")
    with objects.StoreLink(f"ipc://{folder}/pool.store", None) as link:
        link.ask(objects.Hold(b"client", (first, second), os.urandom(16)))
        begin(first, 600)
        with pytest.raises(tb.OutOfMemory, match="--store-limit"):
            begin(second, 600)
        with pytest.raises(tb.Error, match="held first"):
            begin(unheld, 300)
        begin(second, 400)


def test_an_interrupted_client_on_another_host_gives_up_what_it_had_sent(serve, folder):
    code = """
    from tensorbroker_protocol.host import linux
    from tensorbroker_protocol.messages import objects
    linux.create_witness = lambda name: None
    def put(link, contents, advance, usual=objects.StoreLink.put):
        usual(link, [next(contents)])
        print()
        input()
        raise KeyboardInterrupt
    objects.StoreLink.put = put
    with tb.connect(sys.argv[1], backend="cpu"):
        try:
            tb.publish("m", {"a": np.arange(3), "b": np.arange(4)})
        except KeyboardInterrupt:
            pass
    """
    client = start_python(code, serve("--no-gpu").address)
    client.stdout.readline()
    assert len(stored(folder)) == 1
    print(file=client.stdin, flush=True)
    output_of(client)
    until(lambda: not stored(folder))


@pytest.mark.parametrize("items", [[np.ones((2, 2)), np.ones(2)], [{"w": np.ones(2)}]])
def test_a_list_of_layers_is_refused_with_its_key(cpu, items):
    with pytest.raises(TypeError, match=r"the list at 'layers' is not one array.*in a dict"):
        tb.publish("listed", {"layers": items})
