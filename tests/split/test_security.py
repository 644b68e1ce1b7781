import datetime
import ipaddress
import logging
import os
import socket
import stat

import grpc
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from keras_extgrad import split
from keras_extgrad.split import security, token_files
from keras_extgrad.split.security import Token

from .halves import connect, serve, train

pytestmark = pytest.mark.once

SECRET = "correct-horse"


def self_signed(folder):
    """Writes a certificate for loopback, and returns the server's two arguments."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "test")])
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    hosts = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    certificate = builder.add_extension(hosts, critical=False).sign(key, hashes.SHA256())
    pem, pkcs8 = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    folder.mkdir()
    (folder / "cert.pem").write_bytes(certificate.public_bytes(pem))
    (folder / "key.pem").write_bytes(key.private_bytes(pem, pkcs8, serialization.NoEncryption()))
    return {"certificate": folder / "cert.pem", "private_key": folder / "key.pem"}


def test_the_server_listens_on_loopback_by_default():
    with serve() as server:
        assert server.address.startswith("127.0.0.1:")


def port_of(server):
    return int(server.address.rpartition(":")[2])


def test_by_default_only_the_user_who_can_read_the_token_gets_in(tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG)
    monkeypatch.delenv("XDG_STATE_HOME")
    monkeypatch.setenv("HOME", str(tmp_path / "owner"))
    umask = os.umask(0)
    try:
        server = serve().start()
    finally:
        os.umask(umask)
    with server:
        (file,) = (tmp_path / "owner/.local/state/keras-extgrad").iterdir()
        assert [stat.S_IMODE(path.stat().st_mode) for path in (file, file.parent)] == [0o600, 0o700]
        train(connect(server.address), [0])
        monkeypatch.setenv("HOME", str(tmp_path / "other"))
        with pytest.raises(split.SplitError, match=r"token is wrong or missing.*same user"):
            connect(server.address, retries=5).resume(("a", 0), force=True)
        train(connect(server.address, token=Token(secret := file.read_text())), [1])
    assert server.step == 2 and not file.exists()
    assert str(file) in caplog.text and secret not in caplog.text


def test_a_client_that_read_the_token_just_before_a_restart_reads_it_again(monkeypatch):
    def find_and_restart(address):
        monkeypatch.undo()
        found = token_files.find(address)
        server.stop()
        server.start()
        assert token_files.find(address)[1].metadata() != found[1].metadata()
        return found

    with serve() as server:
        monkeypatch.setattr(token_files, "find", find_and_restart)
        train(connect(server.address, retries=1), [0])
        assert server.step == 1


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_the_token_goes_only_to_the_address_that_the_server_holds(host):
    with serve(host=host) as server:
        port = port_of(server)
        assert token_files.find(f"localhost:{port}")[0] == f"127.0.0.1:{port}"
        for other in ("[::1]", "127.0.0.2", "server.invalid"):
            assert token_files.find(f"{other}:{port}")[1] is None
        train(connect(f"localhost:{port}"), [0])


def test_a_server_that_cannot_write_its_token_does_not_start(tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "file"))
    with pytest.raises(OSError, match="Set XDG_STATE_HOME"):
        serve(port=port).start()
    with serve(port=port, insecure=True) as server:
        train(connect(server.address), [0])
        assert server.step == 1


def test_tls_admits_only_a_client_that_trusts_the_certificate(tmp_path):
    files, other = self_signed(tmp_path / "ours"), self_signed(tmp_path / "other")
    with serve(token=SECRET, **files) as server:
        for tls in (False, str(other["certificate"])):
            with pytest.raises(split.SplitError, match="agree on TLS"):
                connect(server.address, token=Token(SECRET), tls=tls).hello()
        train(connect(server.address, token=Token(SECRET), tls=str(files["certificate"])), [0])
        assert server.step == 1


@pytest.mark.parametrize("wrong", [None, "correct-hors", "correct-horses"])
def test_a_wrong_token_is_refused_and_no_token_is_logged(wrong, caplog):
    caplog.set_level(logging.DEBUG)
    with serve(token=SECRET, log_every=1) as server:
        with pytest.raises(split.SplitError, match="token is wrong or missing") as refusal:
            train(connect(server.address, token=wrong and Token(wrong), retries=5), [0])
        assert server.step == 0
        train(connect(server.address, token=Token(SECRET)), [0])
    assert "Step 1: loss" in caplog.text
    assert "correct" not in caplog.text + str(refusal.value) + repr(Token(SECRET))


def test_tokens_are_compared_in_constant_time(monkeypatch):
    lengths = []
    monkeypatch.setattr("hmac.compare_digest", lambda *pair: lengths.extend(map(len, pair)))
    Token(SECRET).admits([("authorization", "x")])
    assert lengths == [32, 32]


@pytest.mark.parametrize("secret", ["", "correct horse", "correct\n", 7])
def test_an_unusable_token_is_refused_without_showing_it(secret):
    with pytest.raises(ValueError, match="printable ASCII") as refusal:
        Token(secret)
    assert "correct" not in str(refusal.value)


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "127.0.0.1.invalid", "localhost.invalid"])
def test_any_other_address_needs_tls_and_a_token_or_an_opt_out(host):
    for tls, token, lacks in [(True, False, "a token"), (False, True, "TLS")]:
        with pytest.raises(ValueError, match=f"lacks {lacks}.*insecure=True"):
            security.require_protection(host, tls=tls, token=token, insecure=False)
    security.require_protection(host, tls=True, token=True, insecure=False)
    security.require_protection(host, tls=False, token=False, insecure=True)


def test_the_server_checks_its_address_before_it_opens_anything(monkeypatch):
    monkeypatch.delattr(grpc, "server")
    with pytest.raises(ValueError, match="not a loopback address"):
        serve(host="server.invalid", token=SECRET)


@pytest.mark.parametrize("address", ["localhost", "a:0", "a:70000", "dns:///a:1", "a:1,b:2", None])
def test_an_address_is_a_host_and_a_port(address):
    with pytest.raises(ValueError, match="'host:port'"):
        security.host_of(address)
