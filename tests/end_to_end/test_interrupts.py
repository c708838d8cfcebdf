"""Ctrl-C at any instant leaves a client whole."""

import pytest

from support.pools import output_of, start_python

PROGRAM = """
import asyncio, faulthandler, random, signal
faulthandler.dump_traceback_later(int(sys.argv[4]) / 10 + 60, exit=True)
client = tb.connect(sys.argv[1], backend=sys.argv[2], host_threshold=100, timeout=30)
rng, armed = random.Random(0), False
small, large = np.arange(8, dtype="int32"), np.arange(2**16, dtype="int32")
weights, base = tb.publish("interrupted", small), tb.asarray(large)
step = tb.compile(lambda x: x * weights + 1)
state, kept = tb.zeros(2**15, dtype="int32"), {}

def reads():
    assert ((tb.asarray(small) + 1).numpy() == small + 1).all()

def calls():
    assert (step(small).numpy() == small * small + 1).all()

def transfers():
    data = large[: rng.choice([2**14, 2**15, 2**16])] + rng.randrange(9)
    assert ((tb.asarray(data) + base[: data.size]).numpy() == data + large[: data.size]).all()

def several():
    n = rng.randrange(9)
    first = base[:300] + n
    kept["last"] = n, first, first[::-1] * 2, first.sum()
    tb.eval(kept["last"][1:])

def writes():
    state[:100] += 1
    assert len(set(state[:100].tolist())) == 1

def lookups():
    assert (tb.lookup("interrupted").numpy() == small).all()

def reconnections():
    if worker := client._session.connection.worker:  # an interrupted reconnection leaves none
        worker.channel.broken = True  # as an interrupted message leaves it
    calls()

def check():
    if kept:
        n, first, second, total = kept["last"]
        expected = large[:300] + n
        assert (first.numpy() == expected).all() and (second.numpy() == expected[::-1] * 2).all()
        assert int(total) == expected.sum()

def interrupt(*_):
    if armed:
        raise KeyboardInterrupt

sys.unraisablehook = lambda _: None  # where one that meets a finaliser goes
signal.signal(signal.SIGALRM, interrupt)
works = [globals()[name] for name in sys.argv[3].split()]
for _ in range(int(sys.argv[4])):
    work = rng.choice(works)
    work()
    try:
        armed = True
        signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 2e-3), 0.05)
        while True:
            work()
    except KeyboardInterrupt:
        armed = False
    signal.setitimer(signal.ITIMER_REAL, 0)
    check()

async def from_other_threads():
    assert await asyncio.to_thread(lambda: int((base + 1)[0])) == int(await (base + 1)[0].numpy_async()) == 1

asyncio.run(from_other_threads())
client.close()
print("whole")
"""


@pytest.mark.parametrize("works", ["reads calls", "transfers several writes lookups", "reconnections lookups"])
@pytest.mark.long_only("on_torch", "on_wgpu")
def test_each_next_read_works(pool, backend, long, works):
    count = (1000 if backend == "cpu" else 200) * (10 if long else 1)
    assert output_of(start_python(PROGRAM, pool.address, backend, works, count), 3000) == "whole"
