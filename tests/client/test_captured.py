"""A compiled function sees the present value of all that it reads, and is traced again only where it must be."""

import cProfile
import gc
import multiprocessing
import pickle
import random
import sys
import textwrap
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import FrozenInstanceError, dataclass, field, replace
from types import ModuleType, SimpleNamespace

import cloudpickle
import numpy as np
import pytest

import tensorbroker as tb
import tensorbroker.numpy as tnp
from support.arrays import close, same
from support.models import parsed
from tensorbroker._programs.recording import Recording
from tensorbroker._tensor.storage import widened

X = np.float32([1, 2, 3])

PRELUDE = """
import collections, contextlib, contextvars, copy, dataclasses, enum, functools, logging, operator, os, threading
import types, weakref
import numpy as np
import tensorbroker as tb
import tensorbroker.numpy as tnp

class Box:
    def __init__(self, **values):
        for name, value in values.items():
            setattr(self, name, value)

def full(value):
    return tb.full(3, float(value), dtype="float32")

given = ()
"""

# A program that defines f, and changes to what f reads. Each must change the result.
CHANGES = {
    "a global tensor": ("w = full(2)\nf = lambda x: x * w", "w = w * 2", "w = w[:1] + 1", "w = 7", "w = full(1)"),
    "a global number": ("n = 2\nf = lambda x: x * n", "n = 3", "n = 0.5", "n = np.float32(4)"),
    "the sign of zero": ("n = 0.0\nf = lambda x: tb.copysign(x, n)", "n = -0.0"),
    "a hidden builtin": ("f = lambda x: abs(x)", "abs = operator.neg"),
    "a closure": (
        """
        def make(w):
            def put(new):
                nonlocal w
                w = new
            return lambda x: (lambda: x * w)(), put
        f, put = make(full(2))
        """,
        *("put(full(3))", "put(4)"),
    ),
    "an argument's attribute": ("cfg = Box(dt=0.1)\ngiven = (cfg,)\nf = lambda x, c: x * c.dt", "cfg.dt = 0.2"),
    "a nested argument": ("c = Box(n=1)\ngiven = ({'a': [c]},)\nf = lambda x, d: x * d['a'][0].n", "c.n = 2"),
    "a function as an argument": (
        "b = Box(n=1)\ngiven = (lambda x, b=b: x * b.n,)\nf = lambda x, g: g(x)",
        "b.n = 2",
    ),
    "a captured object": (
        "a = Box(b=types.SimpleNamespace(dt=1))\nf = lambda x: x * a.b.dt",
        *("a.b.dt = 2", "a.b = Box(dt=3)", "a = Box(b=Box(dt=4))"),
    ),
    "a method": (
        """
        class Net(Box):
            def run(self, x):
                return self.inner(x) * self.w
            def inner(self, x):
                return x + self.b
        net = Net(w=full(2), b=1)
        f = net.run
        """,
        *("net.w = full(3)", "net.b = 2", "Net.inner = lambda self, x: x", "net.inner = lambda x: -x"),
    ),
    "a callable object": (
        "class Net(Box):\n def __call__(self, x): return x * self.w\nf = Net(w=full(2))",
        "f.w = full(3)",
    ),
    "a partial": (
        "a, b = [1], Box(n=1)\nf = functools.partial(lambda a, x, b, c: x * a[0] + b.n + c, a, b=b, c=0)",
        *("a[0] = 2", "b.n = 2", "f.keywords['c'] = 5"),
    ),
    "defaults": (
        "a = [1]\ndef f(x, a=a, *, b=1): return x * a[0] + b",
        *("a[0] = 2", "f.__kwdefaults__['b'] = 2", "f.__defaults__ = ([5],)"),
    ),
    "a function's attribute": ("def f(x): return x * f.n\nf.n = 2", "f.n = 3"),
    "reloaded code": ("def f(x): return x", "f.__code__ = (lambda x: -x).__code__"),
    "a helper": (
        "n = 2\ndef g(x): return x * n\nf = lambda x: g(x)",
        *("n = 3", "def g(x): return x + n", "n = 9"),
    ),
    "another module": (
        "import settings\nfrom settings import scaled\nf = lambda x: scaled(x) + settings.shift",
        *("settings.scale = 3", "settings.shift = 4"),
    ),
    "an import inside": (
        """
        import settings as s
        def f(x):
            import settings
            from settings import shift
            return x * settings.scale + shift
        """,
        *("s.scale = 3", "s.shift = 4"),
    ),
    "a nested compiled function": (
        "make = lambda b: tb.compile(lambda x: x * b.w)\nb = Box(w=full(2))\ng = make(b)\nf = lambda x: g(x) + 1",
        *("b.w = full(3)", "b.w = 4", "g = make(Box(w=5))"),
    ),
    "a gradient": (
        "def make(b): return tb.grad(lambda x: (x * x * b.n).sum())\nb = Box(n=2)\nf = make(b)",
        "b.n = 3",
    ),
    "decorators": (
        """
        def make(b):
            @contextlib.contextmanager
            def scale():
                yield b.n
            @functools.singledispatch
            def shift(x):
                return x + b.m
            return scale, shift
        b = Box(n=2, m=1)
        scale, shift = make(b)
        def f(x):
            with scale() as n:
                return shift(x * n)
        """,
        *("b.n = 3", "b.m = 2"),
    ),
    "class attributes": (
        "class A: n = 1\nclass B(A): pass\nb = B()\nf = lambda x: x * b.n",
        *("A.n = 2", "B.n = 3", "b.n = 4", "del b.n"),
    ),
    "class and static methods": (
        "class A:\n n = 1\n @classmethod\n def g(cls, x): return x * cls.n\nf = A.g",
        "A.n = 2",
    ),
    "a metaclass": (
        """
        class Single(type):
            made = {}
            def __call__(cls): return cls.made.setdefault('it', Box(n=1))
        class A(metaclass=Single): pass
        f = lambda x: x * A().n
        """,
        "A().n = 2",
    ),
    "super": (
        """
        class A(Box):
            def g(self, x): return x * self.__n
        class B(A):
            def g(self, x): return super().g(x) + 1
        b = B(_A__n=2)
        f = b.g
        """,
        "b._A__n = 3",
    ),
    "slots": ("class A: __slots__ = ('n',)\na = A()\na.n = 1\nf = lambda x: x * a.n", "a.n = 2", "a.n = full(3)"),
    "a dataclass": (
        """
        @dataclasses.dataclass(slots=True)
        class A:
            n: int
        a = A(1)
        f = lambda x: x * dataclasses.asdict(a)['n']
        """,
        *("a.n = 2", "a = A(3)"),
    ),
    "a named tuple": (
        "P = collections.namedtuple('P', 'w n')\np = P(full(1), 1)\nf = lambda x: x * p.w + p.n",
        *("p = P(full(2), 1)", "p = P(p.w, 2)"),
    ),
    "a property": (
        "class A(Box):\n @property\n def n(self): return self._n * 2\na = A(_n=1)\nf = lambda x: x * a.n",
        "a._n = 2",
    ),
    "a cached property": (
        """
        class A(Box):
            @functools.cached_property
            def n(self): return self.m
        a = A(m=1)
        f = lambda x: x * a.n
        """,
        *("a.n = 2", "a.m = 3; del a.n", "a.m = 4; del a.n"),
    ),
    "a cached function's object": (
        "n = 1\nget = functools.cache(lambda: Box(n=n))\nf = lambda x: x * get().n",
        *("get().n = 2", "get.cache_clear()", "get().n = 3"),
    ),
    "a computed attribute of a module": (
        "import settings\nf = lambda x: x * getattr(settings, 'SCALE'.lower())",
        "settings.scale = 3",
    ),
    "a computed attribute": (
        "a = Box(w0=1, w1=2)\nf = lambda x: x * sum(getattr(a, f'w{i}') for i in (0, 1))",
        "a.w1 = 3",
    ),
    "all attributes": ("a = Box(p=1)\nf = lambda x: x * sum(vars(a).values())", "a.p = 2", "a.q = 3"),
    "an attribute that comes later": ("a = Box()\nf = lambda x: x * getattr(a, 'n', 1)", "a.n = 2", "a.n = 3"),
    "a dict with attributes": (
        "class D(dict): __getattr__ = dict.__getitem__\nd = D(n=1)\nf = lambda x: x * d.n",
        "d['n'] = 2",
    ),
    "a pattern": ("a = Box(n=1)\ndef f(x):\n match a:\n  case Box(n=n): return x * n", "a.n = 2"),
    "an enum": ("M = enum.Enum('M', 'a b')\nm = M.a\nf = lambda x: x if m is M.a else -x", "m = M.b"),
    "a sentinel": ("a, b = Box(), Box()\nm = Box()\nf = lambda x: x if m is b else -x", "m = b", "m = a"),
    "constant keys": (
        "d = {'a': {'w': full(1)}, 'b': [1, 2]}\nf = lambda x: x * d['a']['w'] + d['b'][-1] + d.get('c', 0)",
        *("d['a']['w'] = full(2)", "d['a'] = {'w': 3}", "d['b'].append(5)", "d['c'] = 1", "del d['c']"),
    ),
    "computed keys": (
        "d = {f'w{i}': full(i) for i in range(3)}\nk = 1\nf = lambda x: x * d[f'w{k}']",
        *("d['w1'] = full(5)", "k = 2"),
    ),
    "a loop over items": (
        "d = {'a': full(2), 'b': 3}\ndef f(x):\n for w in d.values(): x = x * w + 1\n return x",
        *("d['c'] = 4", "d['a'] = d.pop('a')", "del d['b']", "d['a'] = full(7)"),
    ),
    "a list of layers": (
        "layers = [Box(w=full(2)), Box(w=full(3))]\ndef f(x):\n for a in layers: x = x * a.w + 1\n return x",
        *("layers[0].w = full(4)", "layers.reverse()", "layers.append(layers[0])", "layers.pop(1)"),
    ),
    "a list of numbers": ("a = [1, 2, 3]\nf = lambda x: x * tb.asarray(a, dtype='float32') * len(a)", "a[1] = 5"),
    "a set": ("s = {'a'}\nf = lambda x: x if 'b' in s else -x", "s.add('b')"),
    "objects as keys": (
        "k = Box(n=1)\nd = {k: 2}\nf = lambda x: x * sum(a.n * b for a, b in d.items())",
        "k.n = 2",
    ),
    "other containers": (
        """
        d = {'n': 1}
        chain, view = collections.ChainMap(d), types.MappingProxyType({'n': 1})
        queue, get = collections.deque([1]), {}.get
        f = lambda x: x * chain['n'] + view['n'] + queue[0] + get('n', 0)
        """,
        *("d['n'] = 2", "queue.appendleft(3)", "get.__self__['n'] = 4"),
    ),
    "state of a thread or a task": (
        "t, v = threading.local(), contextvars.ContextVar('v')\nt.n = 1\nv.set(1)\nf = lambda x: x * t.n + v.get()",
        *("t.n = 2", "v.set(2)"),
    ),
    "the globals by name": ("n = 1\nf = lambda x: x * globals()['N'.lower()]", "n = 2"),
    "tensors that part or meet": (
        "a = b = full(2)\nf = lambda x: x * a + b",
        *("b = full(3)", "a = full(4)", "b = a"),
    ),
    "a view": (
        "t = tb.asarray(np.float32(range(6)))\nw = t[:3]\nf = lambda x: x * w",
        "w = t[3:]",
        "t += 1",
        "w = (t * 2)[3:]",
    ),
    "a host array": (
        "base = np.ones((2, 3), 'float32')\nh = base[1]\nf = lambda x: x * h",
        *("h[0] = 2", "base += 1", "base.T[2] = 9", "h = base[0]", "h.shape = (3, 1)"),
    ),
    "what is derived from a host array": (
        "h = np.ones(6, 'float32')[::2]\nf = lambda x: x * float(h.sum()) + h * 2",
        "h[1] = 5",
    ),
    "a large host array": (
        "h = np.zeros((1000, 1000), 'float32').T\nf = lambda x: x + h[-1, -3:]",
        "h[-1, -1] = 5",
    ),
    "a host array's length": ("h = np.zeros(2)\nf = lambda x: x * len(h) + h.shape[0]", "h = np.zeros(3)"),
    "a mask": ("h = np.ma.array([1, 2], mask=[0, 0])\nf = lambda x: x * int(h.sum())", "h[0] = np.ma.masked"),
    "an array of objects": ("h = np.array([Box(n=1)])\nf = lambda x: x * h[0].n", "h[0].n = 2"),
    "shared memory": (
        "import multiprocessing\nv = multiprocessing.Value('d', 1)\nf = lambda x: x * v.value",
        "v.value = 2",
    ),
    "a polynomial": ("p = np.polynomial.Polynomial([1, 2])\nf = lambda x: x * float(p(2))", "p.coef[0] = 3"),
    "a fraction": ("from fractions import Fraction\nn = Fraction(1, 2)\nf = lambda x: x * float(n)", "n += 1"),
    "a slice": ("s = slice(2)\nf = lambda x: x[s]", "s = slice(1)"),
    "a buffer": ("b = bytearray(b'abc')\nf = lambda x: x * b[0]", "b[0] = 1"),
    "a small array of ours": (
        "a = tnp.ones(3, 'float32')\nf = lambda x: x * a",
        *("a[0] = 2", "a += 1", "a = a * 2", "a[1:][0] = 9", "a.shape = (3, 1)"),
    ),
    "a large array of ours": (
        "a = tnp.ones(9000, 'float32')\nf = lambda x: x * a[:3] + a.sum()",
        *("a[0] = 2", "a = a * 2"),
    ),
    "a flag that it clears": (
        """
        s = Box(dirty=True, source=[1])
        def f(x):
            if s.dirty:
                s.dirty, s.n = False, s.source.pop()
            return x * s.n
        """,
        *(f"s.source.append({n}); s.dirty = True" for n in (2, 3, 4)),
    ),
    "a cache that it fills": (
        "cache = {}\nf = lambda x: x * cache.setdefault('n', 1)",
        *("cache['n'] = 2", "cache.clear()", "cache['n'] = 3"),
    ),
}

# A program, and a step that is taken between calls. None may cost a trace at each call.
STEPS = {
    "a tensor is replaced": ("w = full(2)\nf = lambda x: x * w", "w = w + 1"),
    "parameters are replaced": (
        "p = {'a': [full(1), full(2)], 'n': 2.0}\nf = lambda x: x * sum(p['a']) * p['n']",
        "p = {'a': [w + 1 for w in p['a']], 'n': p['n'] * 1}",
    ),
    "their object is replaced": ("p = Box(w=full(1))\nf = lambda x: x * p.w", "p = Box(w=p.w + 1)"),
    "an array of ours is replaced": ("a = tnp.ones(3, 'float32')\nf = lambda x: x * a", "a = a + 1"),
    "another global moves": ("n = i = 1\nf = lambda x: x * n", "i += 1"),
    "another attribute moves": ("a = Box(n=1, i=1)\nf = lambda x: x * a.n * getattr(a, 'm', 1)", "a.i += 1"),
    "another item moves": ("d = {'n': 1, 'i': 1}\nf = lambda x: x * d['n'] * d.get('m', 1)", "d['i'] += 1"),
    "a branch that is not taken": (
        "a = Box(i=1, on=False)\ndef log(): print(a.i)\nf = lambda x: log() if a.on else x",
        "a.i += 1",
    ),
    "an array that is only measured": ("h = np.zeros(3)\nf = lambda x: x * len(h) * h.shape[0]", "h += 1"),
    "a generator that it leaves alone": (
        "rng, on = np.random.default_rng(), False\nf = lambda x: x * rng.random() if on else x",
        "rng.random()",
    ),
    "a list is cleared": ("log = []\nf = lambda x: log.append(1) or x", "log.clear()"),
    "counters are reset": (
        "n, a, d = 0, Box(m=0), {'k': 0}\ndef f(x):\n global n\n n += 1\n a.m += 1\n d['k'] += 1\n return x",
        "n = a.m = d['k'] = 0",
    ),
    "it logs": (
        "log = logging.getLogger('a')\nf = lambda x: log.warning('%s', x.shape) or x",
        "log.warning('b')",
    ),
    "it prints": (
        "import io, rich.console\nc = rich.console.Console(file=io.StringIO())\nf = lambda x: c.log(1) or x",
        "c.log(2)",
    ),
    "it imports": ("def f(x):\n import sys, wave\n return x * (__name__ not in sys.modules)", "import colorsys"),
    "it has a cache": ("g = functools.cache(lambda n: np.ones(n, 'float32'))\nf = lambda x: x * g(3)", "g(4)"),
    "it reads a cycle": ("a = [1]\na.append(a)\nb = a\nf = lambda x: x * b[1][1][0]", "pass"),
}


@pytest.fixture
def traces(monkeypatch):
    """Grows with each trace, unseen by the function."""
    made, usual = [], Recording.let_go
    monkeypatch.setattr(Recording, "let_go", lambda *given: (made.append(1), usual(*given))[1])
    return made


@pytest.fixture
def program(cpu, monkeypatch):
    monkeypatch.setitem(sys.modules, "settings", settings := ModuleType("settings"))
    exec("scale, shift = 2, 1\ndef scaled(x): return x * scale", vars(settings))

    def run(source):
        exec(PRELUDE + textwrap.dedent(source), names := {"__name__": "program"})
        return names

    return run


def uncompiled(names):
    return names["f"](tb.asarray(X), *names["given"]).numpy()


@pytest.mark.parametrize("name", CHANGES)
def test_a_call_sees_a_change(program, traces, name):
    source, *changes = CHANGES[name]
    names, plain = program(source), program(source)
    compiled, last = tb.compile(names["f"]), None
    for change in ["pass", *changes]:
        exec(change, names)
        result = compiled(X, *names["given"]).numpy()
        count = len(traces)
        same(compiled(X, *names["given"]), result)
        assert len(traces) == count
        exec(change, plain)
        np.testing.assert_array_equal(result, uncompiled(plain), strict=True)
        assert not np.array_equal(result, last)
        last = result


@pytest.mark.parametrize("name", STEPS)
def test_one_trace_serves_a_loop(program, traces, name):
    source, step = STEPS[name]
    names = program(source)
    compiled = tb.compile(names["f"])
    for _ in range(4):
        same(compiled(X), uncompiled(names))
        exec(step, names)
    assert len(traces) == 1


def test_a_replaced_tensor_and_a_changed_number_reach_each_engine_at_each_size(client):
    w, cfg = tb.ones(3), SimpleNamespace(dt=1.0)
    scale = tb.compile(lambda x: x * w * cfg.dt)
    for step, dt in enumerate([1.0, 1.0, 1.0, 0.5, 0.5]):
        w, cfg.dt = w * 2, dt
        for rows in (2, 3, 4):
            same(scale(np.ones((rows, 3), "float32")), np.full((rows, 3), 2 ** (step + 1) * dt, "float32"))


def test_each_object_of_a_compiled_method_keeps_its_traces(cpu, traces):
    class Layer:
        def __init__(self, n):
            self.n = n

        @tb.compile
        def __call__(self, x):
            return x * self.n

    first, second = Layer(1), Layer(2)
    for n in (3, 4, 5):
        first.n = n
        same(first(X), X * n)
        same(second(X), X * 2)
    assert len(traces) == 4


def test_equal_arguments_share_a_trace_but_not_their_tensors(cpu, traces):
    @dataclass(frozen=True)
    class Settings:
        n: int
        w: tb.Tensor = field(compare=False)

    scale = tb.compile(lambda x, settings: x * settings.n * settings.w)
    for value in (1, 2, 3):
        same(scale(X, Settings(2, tb.ones(3) * value)), X * 2 * value)
    assert len(traces) == 1


@pytest.mark.parametrize(
    "constant",
    ["Fraction(1, 2)", "range(3)", "frozenset([1, 2])", "a.g", "tb.ones(1).device", "Frozen(Fraction(1, 2), a.g)"],
)
def test_a_constant_that_is_made_for_each_call_is_traced_once(program, traces, constant):
    names = program(
        """
        from fractions import Fraction
        class A:
            def g(self): pass
        @dataclasses.dataclass(frozen=True)
        class Frozen:
            p: object
            q: object
        a, f = A(), lambda x, c: x + hasattr(c, 'p') + hasattr(c, 'q')
        """
    )
    compiled = tb.compile(names["f"])
    for _ in range(3):
        same(compiled(X, eval(constant, names)), X + 2 * ("Frozen" in constant))
    assert len(traces) == 1


def test_a_call_with_our_arrays_sees_a_change(cpu):
    n = 2
    scale = tb.compile(lambda x: x * n)
    for n in (2, 3):
        same(scale(tnp.array(X)), X * n)


def test_a_returned_object_is_the_present_one(cpu):
    host = np.zeros(2)
    both = tb.compile(lambda x: (x + 1, host))
    for _ in range(2):
        host = np.zeros(2)
        assert both(X)[1] is host


def test_a_name_that_is_gone_raises_as_it_would_uncompiled(cpu):
    values = {"w": tb.ones(3)}
    scale = tb.compile(lambda x: x * values["w"])
    scale(X)
    del values["w"]
    for _ in range(2):
        with pytest.raises(KeyError, match="w"):
            scale(X)
    values["w"] = 2
    same(scale(X), X * 2)


def test_published_weights_may_be_looked_up_again_or_edited(cpu, traces):
    def publish(n):
        return tb.publish("captured", {"a": {"w": X * n}, "b": {"w": X}})

    def total(x):
        return x * sum(layer["w"] for layer in weights.values())

    weights, compiled = publish(1), tb.compile(total)
    for n in (1, 2, 3):
        publish(n)
        weights = tb.lookup("captured")
        same(compiled(X), X * X * (n + 1))
    assert len(traces) == 1
    for edit in [
        lambda: weights["a"].__setitem__("w", weights["b"]["w"]),
        lambda: weights["a"].update(publish(5)["a"]),
        lambda: weights.setdefault("c", publish(6)["a"]),
        lambda: weights.__ior__({"c": publish(7)["a"]}),
        lambda: weights.pop("a"),
        lambda: weights.__delitem__("b"),
        lambda: weights.update(d=publish(8)["a"]),
        weights.popitem,
        lambda: weights.update(e={"w": 2}),
        lambda: weights["e"].update(w=3),
        weights.clear,
    ]:
        edit()
        same(compiled(X), total(tb.asarray(X)).numpy())
    tb.unpublish("captured")


def test_a_model_may_be_replaced_and_is_then_let_go(cpu):
    def load(n):
        text = "m (float[3] x) => (float[2000, 3] y) { y = Mul(x, w) }"
        return tb.onnx.load(parsed(text, w=np.tile(X * n, (2000, 1))))

    model = load(1)
    run = tb.compile(lambda x: model(x)[0])
    same(run(X), X * X)
    old = [weakref.ref(x) for x in model._weights.values()]
    model = load(2)
    gc.collect()
    assert old and not any(ref() is not None for ref in old)
    same(run(X), X * X * 2)


def test_a_write_to_a_widened_tensor_is_seen(cpu):
    bits = tb.asarray((X.view("uint32") >> 16).astype("uint16"))
    w = widened(bits)
    scale = tb.compile(lambda x: x * w)
    same(scale(X), X * X)
    w += 1
    same(scale(X), X * (X + 1))


@pytest.mark.parametrize("library", ["pandas", "torch"])
def test_a_write_to_another_librarys_array_is_seen(cpu, traces, library):
    module = pytest.importorskip(library)
    values = module.Series(X.copy()) if library == "pandas" else module.tensor(X)
    scale = tb.compile(lambda x: x * float(values.sum()))
    for _ in range(2):
        same(scale(X), X * 6)
    values[0] = 2
    same(scale(X), X * 7)
    assert len(traces) == 2


def test_an_installed_packages_settings_are_seen(cpu):
    package = {"__name__": "helpers", "__file__": "/lib/site-packages/helpers.py"}
    exec("class Settings: n = 1\ndef scaled(x, name): return x * getattr(Settings, name)", package)
    scale = tb.compile(lambda x: package["scaled"](x, "n"))
    for package["Settings"].n in (1, 2):
        same(scale(X), X * package["Settings"].n)


def test_an_optimiser_cannot_be_changed_and_may_be_replaced(cpu):
    optimiser = tb.optim.SGD(1.0)
    step = tb.compile(lambda p: optimiser.update(p, p, {})[0])
    same(step(X), X * 0)
    with pytest.raises(FrozenInstanceError, match="learning_rate"):
        optimiser.learning_rate = 0.5
    optimiser = replace(optimiser, learning_rate=(rate := np.array(0.5, "float32")))
    same(step(X), X / 2)
    rate[...] = 2
    same(step(X), -X)


def test_a_gradient_keeps_no_value(cpu):
    n = 1
    slope = tb.grad(lambda x: (x * x * n).sum())
    for n in (1, 2):
        same(slope(tb.asarray(X)), 2 * X * n)


@pytest.mark.parametrize(
    "source", ["rng.random()", "np.random.rand()", "random.random()", "own.random()", "legacy.rand()"]
)
def test_a_draw_in_this_process_is_made_at_each_call(cpu, source):
    def names():
        np.random.seed(1)
        random.seed(1)
        made = {"rng": np.random.default_rng(1), "own": random.Random(1), "legacy": np.random.RandomState(1)}
        return made | {"np": np, "random": random}

    noisy = tb.compile(eval(f"lambda x: x * {source}", names()))
    results, fresh = [noisy(X) for _ in range(3)], names()
    for result in results:
        close(result, X * np.float32(eval(source, fresh)))


@pytest.mark.parametrize(
    "statement",
    ["global n; n = n + 1", "log.append(len(log))", "d['n'] = d.get('n', 0) + 1", "d[len(d)] = x.shape"],
)
def test_functions_that_share_a_counter_settle(program, traces, statement):
    names = program(f"n, log, d = 0, [], {{}}\ndef f(x):\n {statement}\n return x + 1")
    functions = [tb.compile(names["f"]) for _ in range(3)]
    for turn in range(6):
        count = len(traces)
        for function in functions:
            for x in (X, X.astype("int32")):
                same(function(x), x + 1)
        assert turn < 3 or len(traces) == count


def test_what_the_garbage_collectors_callbacks_read_is_not_watched(program, traces):
    names = program(
        "import gc\nseconds = 0\ndef note(*_):\n global seconds\n seconds = seconds + 1\n"
        "def f(x):\n gc.collect(0)\n return x + 1"
    )
    function = tb.compile(names["f"])
    gc.callbacks.append(names["note"])
    try:
        for _ in range(3):
            same(function(X), X + 1)
            gc.collect(0)
    finally:
        gc.callbacks.remove(names["note"])
    assert len(traces) == 1


def test_functions_that_each_set_a_mode_settle(program, traces):
    names = program(
        """
        a = Box(mode=0)
        def f(x, mode):
            a.mode = mode
            return x * a.mode
        """
    )
    first, second = tb.compile(names["f"]), tb.compile(names["f"])
    for turn in range(6):
        count = len(traces)
        same(first(X, 1) + second(X, 2), X * 3)
        assert turn < 3 or len(traces) == count


def test_a_value_that_it_tidies_is_never_taken_for_a_counter(cpu):
    def scale(x):
        cfg.dt = float(cfg.dt)
        state[len(state)] = None
        return x * cfg.dt * state["n"]

    cfg, state, functions = SimpleNamespace(), {}, [tb.compile(scale), tb.compile(scale)]
    for n in range(1, 12):
        cfg.dt, state["n"] = (n + 1) // 2, n // 2
        for function in functions:
            same(function(X), X * ((n + 1) // 2) * (n // 2))


def test_what_is_dropped_is_freed_without_another_call(cpu):
    class Net:
        def __call__(self, x):
            return x * self.w[:3] + parameters["layers"][0][:3]

    net, parameters = Net(), {"layers": [tb.ones(10_000) + 1]}
    net.w = tb.ones(10_000) + 2
    run = tb.compile(net)
    same(run(X), X * 3 + 2)
    tb.eval(net.w, parameters)
    assert cpu.memory().bytes >= 80_000
    net.w = parameters = None
    assert cpu.memory().bytes == 0


def test_a_host_array_that_keeps_changing_leaves_one_copy_on_the_worker(cpu):
    host = np.zeros(50_000, "float32")
    total = tb.compile(lambda x: (x[0] * host).max())
    for n in range(20):
        host[0] = n
        assert float(total(X)) == n
    assert cpu.memory().bytes < 2 * host.nbytes


@pytest.mark.parametrize("change", ["n = 3", "w = full(3)", "a.n = 3", "d['n'] = 3", "h[0] = 3"])
def test_a_change_by_another_thread_during_the_trace_is_seen(program, change):
    names = program(
        """
        n, w, a, d, h = 1, full(1), Box(n=1), {'n': 1}, np.ones(1, 'float32')
        def g(x): return x * n * w * a.n * d['n'] * h
        def f(x):
            y = g(x)
            pause()
            return y
        """
    )
    with ThreadPoolExecutor(1) as other:
        names["pause"] = lambda: other.submit(exec, change, names).result()
        compiled = tb.compile(names["f"])
        same(compiled(X), X)
        same(compiled(X), X * 3)


def test_threads_never_see_half_of_the_new_weights(cpu):
    def both(x):
        first, second = pair
        return x * first - x * second

    pair, compiled, done = [tb.ones(3), tb.ones(3)], tb.compile(both), threading.Event()

    def call():
        while not done.is_set():
            same(compiled(X), X * 0)

    with ThreadPoolExecutor(3) as threads:
        calls = [threads.submit(call) for _ in range(3)]
        for n in range(100):
            pair = [tb.ones(3) * n, tb.ones(3) * n]
            tb.eval(pair)
        done.set()
    for finished in calls:
        finished.result()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_and_a_pickled_copy_see_their_own_changes(cpu):
    cfg, context = SimpleNamespace(n=2), multiprocessing.get_context("fork")
    scale, results = tb.compile(lambda x: x * cfg.n), context.SimpleQueue()
    same(scale(X), X * 2)

    def change():
        cfg.n = 3
        results.put(scale(X).tolist())

    (child := context.Process(target=change)).start()
    child.join()
    assert child.exitcode == 0
    assert results.get() == [3, 6, 9]
    copy, its_own = pickle.loads(cloudpickle.dumps((scale, cfg)))
    for its_own.n in (4, 5):
        same(copy(X), X * its_own.n)
    same(scale(X), X * 2)


def test_a_debugger_and_a_profiler_go_on_working(cpu):
    def scale(x):
        return x * n

    def afterwards():
        pass

    def debugger(frame, event, argument):
        events.append((frame.f_code.co_name, event))
        if frame.f_code.co_name == "afterwards" and event == "line":  # as at a prompt
            prompted.append(at_prompt(X).tolist())
        return debugger if frame.f_code.co_name in ("scale", "afterwards") else None

    n, events, prompted, compiled, at_prompt = 1, [], [], tb.compile(scale), tb.compile(scale)
    previous = sys.gettrace()
    with cProfile.Profile() as profile:
        sys.settrace(debugger)
        try:
            for n in (2, 3):
                same(compiled(X), X * n)
                afterwards()
        finally:
            sys.settrace(previous)
    assert events.count(("scale", "line")) == 2
    assert prompted == [[2, 4, 6], [3, 6, 9]]
    assert [entry.callcount for entry in profile.getstats() if entry.code is afterwards.__code__] == [2]
