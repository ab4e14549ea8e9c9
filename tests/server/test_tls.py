"""--tls-cert and --tls-key."""

import os
import ssl
import subprocess
import sys
from pathlib import Path

import httpx
import numpy as np
import pytest
import trustme
from cryptography.hazmat.primitives import serialization

import opyard
from opyard._cli import doctor
from opyard_service.cli.tls import server_context
from server.doors import UPGRADE, answer_in, connect, refused
from server.peers import rest_of
from support.servers import ServerProcess

HEALTH_CHECK = Path(__file__).parents[2] / "docker/healthcheck.py"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(folder / "ca")
    issued.cert_chain_pems[0].write_to_path(folder / "cert")
    issued.private_key_pem.write_to_path(folder / "key")
    issued.private_key_and_cert_chain_pem.write_to_path(folder / "both")
    authority.private_key_pem.write_to_path(folder / "other-key")
    key = serialization.load_pem_private_key(issued.private_key_pem.bytes(), None)
    form = (serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8)
    locked = key.private_bytes(*form, serialization.BestAvailableEncryption(b"password"))
    (folder / "locked-key").write_bytes(locked)
    (folder / "junk").write_text("junk")
    return folder


@pytest.fixture(scope="module")
def secure(data_dir, files):
    flags = ("--tls-cert", files / "cert", "--tls-key", files / "key", "--stall-seconds", 1.5)
    with ServerProcess(data_dir, *flags) as server:
        yield server


@pytest.mark.heavy
def test_the_client_calls_over_https_with_no_stream(secure, files):
    assert secure.url.startswith("https://")
    x = np.arange(2**22, dtype=np.float32)
    with opyard.connect(secure.url, verify=str(files / "ca")) as yard:
        assert yard.transport == "http"
        np.testing.assert_array_equal((yard.put(x) + 1).numpy(), x + 1)
    with pytest.raises(opyard.Unavailable, match="does not run over TLS"):
        opyard.connect(secure.url, transport="stream", verify=str(files / "ca"))
    with pytest.raises(opyard.Unavailable, match="CERTIFICATE_VERIFY_FAILED"):
        opyard.connect(secure.url)


@pytest.mark.heavy
def test_an_upgrade_over_tls_is_told_why_it_failed(secure, files):
    trust = ssl.create_default_context(cafile=files / "ca")
    response = httpx.get(f"{secure.url}/v1/stream", headers=UPGRADE, verify=trust, trust_env=False)
    with refused(400, "does not run over TLS"):
        answer_in(response)


@pytest.mark.heavy
def test_a_peer_that_is_silent_in_or_after_the_handshake_is_dropped(secure, files):
    trust = ssl.create_default_context(cafile=files / "ca")
    with (
        connect(secure.url) as before,
        trust.wrap_socket(connect(secure.url), server_hostname="127.0.0.1") as after,
    ):
        assert rest_of(before) == rest_of(after) == b""


@pytest.mark.heavy
def test_the_images_health_check_follows_the_variable(secure, server, files):
    def status(port, **variables):
        environment = {**os.environ, "OPYARD_HTTP_PORT": str(port), **variables}
        return subprocess.run([sys.executable, "-IS", HEALTH_CHECK], env=environment).returncode

    assert status(secure.port, OPYARD_TLS_CERT=str(files / "cert")) == status(server.port) == 0
    assert status(secure.port) == 1


@pytest.mark.heavy
def test_doctor_says_how_to_trust_the_certificate(secure, files, monkeypatch):
    (finding,) = doctor._connection(secure.url, None)
    assert (finding.verdict, "SSL_CERT_FILE" in finding.fix) == ("failed", True)
    monkeypatch.setenv("SSL_CERT_FILE", str(files / "ca"))
    assert [each.verdict for each in doctor._connection(secure.url, None)] == ["ok"]


def test_one_file_may_hold_both(files):
    assert server_context(files / "both", None).protocol == ssl.PROTOCOL_TLS_SERVER


@pytest.mark.parametrize(
    ("certificate", "key", "cause"),
    [
        (None, "key", "--tls-key needs --tls-cert"),
        ("missing", "key", "Cannot read --tls-cert .*missing: No such file"),
        ("cert", ".", "Cannot read --tls-key .*: Is a directory"),
        ("junk", "key", "junk holds no certificate"),
        ("key", "cert", "key holds no certificate"),
        ("cert", "junk", "junk holds no private key"),
        ("cert", None, "give --tls-key too"),
        ("cert", "other-key", "other-key is not that of the certificate"),
        ("cert", "locked-key", "locked-key is encrypted"),
    ],
)
def test_a_bad_file_is_named(files, certificate, key, cause):
    with pytest.raises(opyard.Error, match=cause):
        server_context(certificate and files / certificate, key and files / key)
