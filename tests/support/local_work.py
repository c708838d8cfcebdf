"""For tests that must decide where tensorbroker.numpy's larger work runs, whatever they have read."""

from math import inf


def never_keep(monkeypatch):
    monkeypatch.setattr("tensorbroker._graph.local_work._TRIPS_BEFORE_KEEPING", inf)


def maybe_change_sides(client, rng):
    """Now and then, start or stop keeping work in the client."""
    local = client._session.local
    if rng.random() < 0.2:
        if local.is_keeping:
            local.spend(inf)
        else:
            for _ in range(9):
                local.earn()
