from prometheus_client.parser import text_string_to_metric_families

from support.statuses import ODD_NAME, STATUS, USAGE
from tensorbroker_broker.pool import rates
from tensorbroker_broker.web import metrics
from tensorbroker_protocol.messages.compute import Tally
from tensorbroker_protocol.messages.figures import ERROR_REASONS
from tensorbroker_protocol.messages.status import Load, printable

LABELS = ("model", "kind", "version", "worker", "backend", "reason", "le", "key", "program")


def samples(name, status=STATUS):
    families = text_string_to_metric_families(metrics.render(status).decode())
    found = [sample for family in families for sample in family.samples if sample.name == f"tensorbroker_{name}"]
    return [(*(s.labels[label] for label in LABELS if label in s.labels), s.value) for s in found]


def test_workers_and_backends():
    assert samples("worker_memory_bytes") == [("gpu0", 3 * 2**20), ("cpu0", 0)]
    assert samples("worker_restarts_total") == [("gpu0", 2), ("cpu0", 0)]
    assert samples("worker_queue_seconds_total") == [("gpu0", 0.25), ("cpu0", 0)]
    assert samples("worker_fallbacks_total") == [("gpu0", "no float64", 7)]
    assert samples("backend_available") == [("gpu", 1), ("software", 0)]
    kinds = {family.name: family.type for family in text_string_to_metric_families(metrics.render(STATUS).decode())}
    assert (kinds["tensorbroker_worker_requests"], kinds["tensorbroker_worker_up"]) == ("counter", "gauge")


def test_batch_sizes_are_a_cumulative_histogram():
    buckets = {le: runs for worker, le, runs in samples("worker_batch_size_bucket") if worker == "gpu0"}
    assert buckets == {"1": 5, "2": 5, "4": 8, "8": 8, "16": 8, "32": 8, "64": 8, "128": 8, "256": 8, "+Inf": 8}
    assert samples("worker_batch_size_sum")[0] == ("gpu0", 5 + 6 + 4)
    assert samples("worker_batch_size_count")[0] == ("gpu0", 8)


def test_clients_are_summed_and_their_names_stay_inside_their_labels():
    assert samples("client_memory_bytes") == [
        ("gpu0", "ana", "train.py", 3 * 2**20),
        ("gpu0", "", '<img src=x onerror="document.title=1">\\"} 1\\n\\x1b[2J\\u202e', 0),
    ]


def test_names_that_read_the_same_make_one_series():
    clients = tuple(STATUS.clients[0].replace(program=name) for name in ("a\n", "a\\n"))
    assert samples("clients", STATUS.replace(clients=clients)) == [("gpu0", "ana", "a\\n", 2)]


def test_each_model_has_its_series_from_before_its_first_call():
    odd = printable(ODD_NAME)
    assert samples("model_calls_total") == [("chat", 4), (odd, 0)]
    assert samples("model_errors_total")[:4] == [("chat", *pair) for pair in zip(ERROR_REASONS, (1, 0, 0, 0))]
    assert samples("model_generated_tokens_total") == [("chat", 90), (odd, 0)]
    assert (samples("model_weight_bytes")[0], samples("model_kv_cache_bytes")[0]) == (
        ("chat", 2**21),
        ("chat", 2**20),
    )
    assert samples("model_info") == [("chat", "model", "c" * 32, 1)]
    assert samples("model_published_timestamp_seconds") == [("chat", 1000)]
    buckets = {le: n for model, le, n in samples("model_latency_seconds_bucket") if model == "chat"}
    assert [buckets[le] for le in ("0.00025", "0.0005", "0.001", "120", "+Inf")] == [0, 3, 4, 4, 4]
    assert samples("model_latency_seconds_sum")[0] == ("chat", 0.002)
    assert samples("model_time_to_first_token_seconds_count") == [("chat", 3), (odd, 0)]
    assert samples("model_batch_size_sum")[0] == ("chat", 90)


def test_rates_come_from_the_difference_of_two_reports():
    later = USAGE.replace(
        generated_tokens=40,
        requests=60,
        busy_seconds=3.0,
        queue_seconds=0.75,
        batches=(6, 0, 2, 1, 1),
        fallbacks=(Tally("x", 11),),
    )
    assert rates.load(USAGE, later, 2.0) == Load(5.0, 0.5, 0.05, 3.0, 2.0, 1.0, 20.0)
    assert rates.load(USAGE, USAGE, 1.0) == rates.load(USAGE, later, 0.0) == Load()
