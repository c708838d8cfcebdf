"""A client, a broker and a worker on a host each, with links that are cut and restored."""

import select
import subprocess
import sys

from support.network import Team, hosts, ready_at
from support.pools import COMMAND, until

# Each line is the seconds to allow. The answer is the running total's ends, and the count of recoveries.
CLIENT = """
import sys, numpy as np, tensorbroker as tb
client = tb.connect(sys.argv[1], backend="cpu", key=sys.argv[2], server_key=sys.argv[3])
step = tb.publish("step", np.arange(1, 100_001))
total = tb.asarray(np.full(100_000, 7))
for line in sys.stdin:
    total += step
    try:
        print(*total[::99_999].numpy(timeout=float(line)), client.stats().recoveries)
    except tb.Timeout:
        print("timeout")
"""


def test_values_stay_right_when_links_are_cut_and_restored(folder):
    with hosts("laptop", "head", "rack") as net, Team(folder) as team:
        team.serve("--cpu-workers", "0", "--stuck-timeout", "3", address="tcp://0.0.0.0:7600", on=net.on("head"))
        team.address = f"tcp://{net.ip['head']}:7600"
        rack = team.join("--device", "cpu", "--advertise", f"{net.ip['rack']}:7601", on=net.on("rack"))
        assert ready_at(rack) == f"tcp://{net.ip['rack']}:7601"
        arguments = [team.address, *team.keys("alice").values()]
        client = team.start([*net.on("laptop"), sys.executable, "-u", "-c", CLIENT, *arguments])

        def add(seconds=120):
            print(seconds, file=client.stdin)

        def answer():
            return client.stdout.readline().strip()

        def listed():
            status = [*net.on("head"), *COMMAND, "status", "--address", team.address, *team.flags("root")]
            return subprocess.check_output(status, text=True)

        add()
        assert answer() == "8 100007 0"

        # The client's own link: a read gives up, another waits, and the same worker then answers it.
        net.cut("laptop")
        add(0.3)
        assert answer() == "timeout"
        add()
        assert not select.select([client.stdout], [], [], 0.3)[0]
        net.restore("laptop")
        assert answer() == "10 300007 0"

        # The worker's link, until the broker gives it up. It joins again, and the client replays.
        assert f"{net.ip['rack']}/cpu0" in listed()
        net.cut("rack")
        add()
        until(lambda: "cpu0" not in listed())
        net.restore("rack")
        assert ready_at(rack) == f"tcp://{net.ip['rack']}:7601"
        words = answer().split()
        assert words[:2] == ["11", "400007"]
        add()
        assert answer() == "12 500007 1"
