import io
import json

from rich.console import Console, Group

from support.statuses import CHAT, ODD_NAME, STATUS
from tensorbroker._cli import top


def test_the_overview_puts_the_busiest_client_first():
    assert top.overview("ipc://pool", STATUS.replace(clients=STATUS.clients[:2], models=(CHAT,))) == [
        "pool at ipc://pool, broker pid 10",
        "software is unavailable: no software adapter is installed",
        "fell back 7 times: no float64",
        "",
        "worker  state  pid  clients  memory          busy  req/s  queue    batch  restarts  adapter",
        "gpu0    ready  11   3        3 MiB of 1 GiB  50%   300    2.00 ms  3.0    2         Card",
        "cpu0    ready  12   0        0 B             10%   100    6.00 ms  1.0    0         NumPy",
        "",
        "model  calls  errors  calls/s  p50     p99    queue  batch  tokens/s  first-token  weights  KV",
        "chat   4      1       0.4      0.4 ms  2.5 s  25 ms  2.0    9.0       30 ms        2 MiB    1 MiB",
        "",
        "program   key  host  pid  worker  memory           busy  req/s  weight",
        "train.py  ana  -     22   gpu0    2 MiB of 16 MiB  40%   290    2",
        "train.py  ana  -     21   gpu0    1 MiB            10%   10     1",
    ]


def test_no_name_can_drive_the_terminal():
    odd = ODD_NAME[-8:]
    status = STATUS.replace(
        workers=(STATUS.workers[0].replace(name=odd, adapter=odd, last_exit=odd, seconds_since_exit=1),),
        models=(CHAT.replace(name=odd),),
        clients=(STATUS.clients[0].replace(program=odd, key=odd, worker=odd),),
        backends=(STATUS.backends[1].replace(reason=odd),),
    )
    text = "".join([*top.overview("", status), *top.summary("", status)])
    assert text.isprintable()
    assert text.count(r"\n\x1b[2J\u202e") == 13


def test_long_names_keep_their_ends_and_many_models_leave_room_for_the_clients():
    models = tuple(CHAT.replace(name=f"team/{'x' * 100}/{n}") for n in range(30))
    lines = top.overview("", STATUS.replace(models=models))
    names = [line.split()[0] for line in lines if line.startswith("team/")]
    assert (len(set(names)), max(map(len, names))) == (12, 32)
    assert "and 18 more, which --json lists" in lines


def test_a_crash_is_told_with_its_time():
    status = STATUS.replace(workers=(STATUS.workers[0].replace(last_exit="crashed", seconds_since_exit=200),))
    for lines in (top.overview("", status), top.summary("", status)):
        assert "gpu0 last ended 3 min ago: it crashed" in lines


def test_a_screen_never_wraps_or_scrolls():
    console = Console(file=io.StringIO(), width=10)
    console.print(Group(top.screen(["abcdefghijk", "日本語の名前", "[b]:dog:", "d", "e"], rows=4)))
    assert console.file.getvalue().splitlines() == ["abcdefghi…", "日本語の …", "[b]:dog:", "and 2 more"]


def test_markup_in_a_name_stays_text():
    status = STATUS.replace(clients=(STATUS.clients[0].replace(program="[/b][red]:dog:"),))
    assert top.overview("", status)[-1].startswith("[/b][red]:dog:  ")


def test_json_is_one_line_with_names_as_they_are(capsys):
    top.top(lambda: ("ipc://pool", STATUS), in_json=True, interval=None)
    (line,) = capsys.readouterr().out.splitlines()
    report = json.loads(line)
    assert line.isprintable()
    assert report["clients"][2]["program"] == ODD_NAME
    model = report["models"][0]
    assert (model["calls"], model["errors"], model["latency_seconds"]["buckets"]["0.0005"]) == (4, 1, 3)
    worker = report["workers"][0]
    assert (worker["batches"], worker["fallbacks"]) == ({"1": 5, "3": 2, "4": 1}, {"no float64": 7})
    assert (worker["bytes"], worker["requests_per_second"]) == (3 * 2**20, 300)
