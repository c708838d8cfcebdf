"""The version of the protocol, which a client and a pool must share."""

import re

from tensorbroker_protocol.errors import Failure

VERSION = 2
# A pool of any version begins its refusal so.
_REFUSAL = re.compile(r"this side speaks protocol version (\d+), and the pool speaks version (\d+)\.")


def mismatch(caller: int, pool: int) -> str:
    """For the caller, which is a client, the command line or a host of workers."""
    remedy = (
        "Upgrade tensorbroker on this side, to the pool's release."
        if caller < pool
        else "Upgrade the pool: install this side's release of tensorbroker for it, end its broker with SIGTERM, "
        "and start it again. A pool that a client started ends by itself, 10 s after its last client."
    )
    return f"this side speaks protocol version {caller}, and the pool speaks version {pool}. {remedy}"


def reworded(failure: Failure) -> Failure:
    """The newer side gives the remedy for a mismatch, since it knows both versions."""
    if (versions := _REFUSAL.match(failure.message)) and (pool := int(versions[2])) < VERSION:
        return failure.replace(message=mismatch(VERSION, pool))
    return failure
