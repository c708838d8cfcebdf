from tensorbroker_protocol.cache import Cache


def test_what_was_used_longest_ago_goes_first_until_the_weights_fit():
    cache = Cache(10, (evicted := []).append)
    for key in "abc":
        cache.put(key, key.upper(), 3)
    assert (cache.get("a"), cache.get("z")) == ("A", None)
    cache.put("d", "D", 6)
    assert (list(cache), evicted) == (["a", "d"], ["B", "C"])
    cache.put("e", "E", 99)
    assert cache.values() == ["E"]


def test_replacing_discarding_and_clearing_give_room_back():
    cache = Cache(2)
    for free in (lambda: cache.put("a", 0, 0), lambda: cache.discard("a"), cache.clear):
        cache.put("a", 1, 2)
        free()
        cache.put("b", 2)
        cache.put("c", 3)
        assert "b" in cache and "c" in cache
