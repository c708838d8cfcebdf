"""Which name a worker's counts go to, and how they add up."""

import hashlib

import pytest

from tensorbroker_broker.pool.directory import Directories, Listing
from tensorbroker_broker.pool.ledger import MAX_MODELS, Ledger
from tensorbroker_protocol.messages.figures import Counts, Histogram, ModelLoad, ModelUsage, join_prefixes
from tensorbroker_protocol.messages.status import PublishedStatus, Usage


def sizes(weights):
    """Each word is a tensor, of a byte for each letter."""
    return {join_prefixes([hashlib.sha256(word.encode()).hexdigest()]): len(word) for word in weights.split()}


def publish(names, before=None):
    """A name with a colon is private."""
    listings = [
        Listing(PublishedStatus(name, 1, "model"), name, name.rpartition(":")[0], sizes(weights))
        for name, weights in names.items()
    ]
    return (before or Directories()).after(listings)


def called(weights, calls=1, **more):
    counts = Counts(Histogram((0, calls), calls * 0.0004), started=calls, queue_seconds=calls * 0.0001)
    model = ModelUsage(b"".join(sizes(weights)), sum(sizes(weights).values()), counts, **more)
    return Usage(models=(model,), resident=model.weights, published_bytes=model.weight_bytes)


def calls(directory, *programs):
    ledger = Ledger(0)
    for weights in programs:
        ledger.hear(called(weights), directory)
    return {
        model.name: model.counts.latency.count for model in ledger.models([], directory) if model.counts.started
    }


@pytest.mark.parametrize(
    ("weights", "name"),
    [
        ("layers head", "base"),
        ("layers", "base"),
        ("layers tuned", "tuned"),
        ("layers head lora", "adapted"),
        ("layers head own", "base"),
        ("head unpublished", "(unnamed)"),
    ],
)
def test_a_program_counts_under_the_name_that_has_most_of_its_weights_and_the_least_else(weights, name):
    names = {"base": "layers head", "tuned": "layers tuned", "adapted": "layers head lora"}
    assert calls(publish(names).full, weights) == {name: 1}


def test_names_with_the_same_weights_show_the_same_calls_and_say_so():
    ledger, directory = Ledger(0), publish({"prod": "layers", "v3": "layers"}).full
    ledger.hear(called("layers"), directory)
    rows = [(m.name, m.counts.latency.count, m.same_as) for m in ledger.models([], directory)]
    assert rows == [("prod", 1, ("v3",)), ("v3", 1, ("prod",))]


def test_a_replaced_version_counts_under_its_name_unless_another_has_it_now():
    second = publish({"prod": "second"}, publish({"prod": "first"}))
    assert calls(second.full, "first", "second") == {"prod": 2}
    assert calls(publish({"prod": "second", "old": "first"}, second).full, "first") == {"old": 1}


def test_private_names_are_one_label_for_each_key_and_take_no_shared_names_calls():
    directories = publish({"chat": "layers pooler", "ana:copy": "layers", "ana:a": "first", "ana:b": "second"})
    programs = ("layers", "first", "second")
    assert calls(directories.full, *programs) == {"chat": 1, "ana:a": 1, "ana:b": 1}
    assert calls(directories.public, *programs) == {"chat": 1, "(private to ana)": 2}


def test_memory_is_summed_over_workers_and_a_shared_layer_counts_for_each_name():
    ledger, directory = Ledger(0), publish({"base": "layers head", "tuned": "layers tuned"}).full
    usages = [called("layers head", streams=2, cache_bytes=100), called("layers head", streams=1, cache_bytes=50)]
    for usage in usages:
        ledger.hear(usage, directory)
    rows = [(m.name, m.streams, m.weight_bytes, m.cache_bytes) for m in ledger.models(usages, directory)]
    assert rows == [("base", 3, 20, 150), ("tuned", 0, 12, 0)]


def test_rates_are_of_the_last_ten_seconds_and_counts_stay():
    ledger, directory = Ledger(0), publish({"chat": "layers"}).full
    for now in range(1, 21):
        ledger.hear(called("layers", 30), directory)
        ledger.tick(directory, now)
    (model,) = ledger.models([], directory)
    assert tuple(model.load) == pytest.approx((30, 0, 0, 0.000375, 0.0004975, None, 0.0001, None))
    for now in range(21, 31):
        ledger.tick(directory, now)
    (model,) = ledger.models([], directory)
    assert (model.load, model.counts.latency.count) == (ModelLoad(), 600)


def test_labels_are_bounded_and_an_unpublished_name_gives_up_its_own():
    names = {f"m{n:03}": f"w{n}" for n in range(MAX_MODELS + 20)}
    ledger, directory = Ledger(0), publish(names).full
    assert len(ledger.models([], directory)) == MAX_MODELS
    for weights in reversed(names.values()):
        ledger.hear(called(weights), directory)
    counted = {model.name: model.counts.latency.count for model in ledger.models([], directory)}
    assert counted == dict.fromkeys(list(names)[20:], 1) | {"(other)": 20}
    ledger.tick(directory := publish({"m000": "w0"}).full, 1)
    ledger.hear(called("w0"), directory)
    assert [(m.name, m.counts.latency.count) for m in ledger.models([], directory)] == [
        ("(other)", 20),
        ("m000", 1),
    ]
