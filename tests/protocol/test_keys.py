"""Keys and addresses, as people keep and type them."""

import stat
from pathlib import Path

import pytest

from support.pools import command
from tensorbroker_protocol.host import addresses, keys

# Alice's pair in RFC 7748, section 6.1.
SECRET = "77076d0a7318a57d3c16c17251b26645df4c2f87ebc0992ab177fba51db92c2a"
PUBLIC = "8520f0098930a754748b7ddcb43ef75a0dbf3a0d26381af4eba4a98eaa9b4e6a"


def test_a_keys_text_is_its_curve25519_bytes():
    assert keys.public_of(keys.load(keys.SECRET, f"tbsec-{SECRET}")).hex() == PUBLIC


def test_keygen_makes_an_owner_only_pair_and_never_replaces_a_file(tmp_path):
    done = command("keygen", f"{tmp_path}/alice")
    secret, public = tmp_path / "alice.key", tmp_path / "alice.pub"
    assert [stat.S_IMODE(path.stat().st_mode) for path in (secret, public)] == [0o600, 0o600]
    assert keys.public_of(keys.load(keys.SECRET, str(secret))) == keys.load(keys.PUBLIC, str(public))
    assert (public.read_text() in done.stdout, secret.read_text() in done.stdout) == (True, False)
    secret.unlink()
    kept = public.read_text()
    with pytest.raises(ValueError, match="never replaced"):
        keys.write_pair(tmp_path / "alice")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"alice.pub": kept}


def test_a_key_saved_on_windows_is_read(tmp_path):
    (tmp_path / "pool.pub").write_bytes(f"tbpub-{PUBLIC.upper()}\r\n".encode("utf-8-sig"))
    assert keys.load(keys.PUBLIC, f"{tmp_path}/pool.pub").hex() == PUBLIC


@pytest.mark.parametrize(
    ("kind", "content", "mode", "cause"),
    [
        (keys.SECRET, f"tbsec-{SECRET}", 0o644, "chmod 600"),
        (keys.SECRET, f"tbpub-{PUBLIC}", 0o600, "is a public key, where the secret one"),
        (keys.PUBLIC, f"tbsec-{SECRET}", 0o600, "is a secret key, where the public one"),
        (keys.SECRET, f"tbsec-{SECRET[:-1]}", 0o600, "is not a secret key"),
    ],
)
def test_a_wrong_key_file_is_named_and_its_secret_is_not_shown(tmp_path, kind, content, mode, cause):
    path = Path(tmp_path, "file")
    path.write_text(content)
    path.chmod(mode)
    with pytest.raises(ValueError, match=cause) as raised:
        keys.load(kind, str(path))
    assert SECRET[:20] not in str(raised.value)


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("TCP://rack7:7600/", "tcp://rack7:7600"),
        ("tcp://0.0.0.0:7600", "tcp://127.0.0.1:7600"),
        ("tcp://[::]:7600", "tcp://[::1]:7600"),
    ],
)
def test_the_address_that_serve_was_given_reaches_it(given, meant):
    assert addresses.of_pool(given) == meant


@pytest.mark.parametrize(
    "given", ["tcp://rack7", "tcp://rack7:*", "tcp://rack7:65536", "tcp://a;b:1", "rack7:7600"]
)
def test_a_bad_address_is_refused(given):
    with pytest.raises(ValueError, match=r"address|names no port"):
        addresses.of_pool(given)


def test_a_wildcard_in_a_lease_is_the_host_at_which_the_broker_was_reached():
    assert addresses.reached_through("tcp://*:9", "tcp://[fd00::1]:7600") == "tcp://[fd00::1]:9"
    assert addresses.reached_through("tcp://rack8:9", "tcp://rack7:7600") == "tcp://rack8:9"
