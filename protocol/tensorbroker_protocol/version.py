"""The version of the protocol, which a client and a pool must share."""

VERSION = 2
