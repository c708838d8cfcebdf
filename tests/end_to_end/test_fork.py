import pytest

from support.pools import run_python

FORKING = """
import threading, traceback

def child(check):
    if not (pid := os.fork()):
        try:
            check()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        sys.exit(0)  # a normal exit, whose clean-up must leave the parent's lease alone
    return pid

def succeeded(*pids):
    return [os.waitpid(pid, 0)[1] for pid in pids] == [0] * len(pids)

client = tb.connect(sys.argv[1], backend=sys.argv[2], host_threshold=0, recover=sys.argv[3] == "True")
"""


def forking(code, pool, backend, recover=True):
    return run_python(FORKING + "if True:" + code, pool.address, backend, recover)


def test_children_rebuild_what_they_inherit(pool, backend):
    code = """
    x = tb.asarray([1.0, 2.0])
    large = tb.asarray(np.ones(2**18, "float32")) * 2
    weights = tb.publish("forked", np.float32([10, 20]))
    tb.eval(x, large)
    pending = x * 3
    def check():
        assert (x + 1).tolist() == [2, 3] and (pending + weights).tolist() == [13, 26]
        assert float(large.sum()) == 2**19
    children = child(check), child(check)
    check()
    print(succeeded(*children), (x + 2).tolist(), client.stats().recoveries)
    """
    assert forking(code, pool, backend) == "True [3.0, 4.0] 0"


def test_a_parents_later_uploads_do_not_change_what_a_child_inherited(pool):
    code = """
    x = tb.asarray(np.ones(2**18, "float32"))
    tb.eval(x)
    wait, go = os.pipe()
    def check():
        os.read(wait, 1)
        assert float(x.sum()) == 2**18
    pid = child(check)
    del x
    for _ in range(5):
        tb.eval(tb.asarray(np.zeros(2**18, "float32")))
    os.write(go, b"!")
    print(succeeded(pid))
    """
    assert forking(code, pool, "cpu") == "True"


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_forking_while_other_threads_compute(pool):
    code = """
    x = tb.asarray([1.0, 2.0]) * 2
    def busy():
        while not done:
            assert (x + 1).tolist() == [3, 5]
    done = False
    threads = [threading.Thread(target=busy) for _ in range(2)]
    [thread.start() for thread in threads]
    def check():
        assert (x - 1).tolist() == [1, 3]
    print(all(succeeded(child(check)) for _ in range(20)))
    done = True
    """
    assert forking(code, pool, "cpu") == "True"


def test_without_recovery_a_child_is_told_why_and_can_start_afresh(pool):
    code = """
    x = tb.ones(3000) * 2
    tb.eval(x)
    def check():
        try:
            (x + 1).numpy()
        except tb.WorkerLost as error:
            print("fork" in str(error), float(tb.ones(3).sum()))
    assert succeeded(child(check))
    """
    assert forking(code, pool, "cpu", recover=False) == "True 3.0"
