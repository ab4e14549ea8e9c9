"""--tls-cert and --tls-key."""

import asyncio
import os
import ssl
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import trustme
from cryptography.hazmat.primitives import serialization

import opyard
from opyard._cli import doctor
from opyard_service.cli.tls import server_context
from opyard_service.runtime.bounds import Bounds
from server.doors import UPGRADE, connect, head, open_door, read_response, run
from server.gate import Gated
from server.peers import message, rest_of
from support.servers import ServerProcess, server_thread
from support.waiting import eventually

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


@pytest.fixture(scope="module")
def gated(data_dir, files):
    gated, bounds = Gated(), Bounds(running_calls=1)
    with server_thread(data_dir, gated.library, tls_cert=files / "both", bounds=bounds) as served:
        gated.url, gated.engine = served
        yield gated


@pytest.mark.heavy
@pytest.mark.parametrize(("asked", "transport"), [("auto", "stream"), ("http", "http")])
def test_both_clients_call_over_tls(secure, files, asked, transport):
    assert secure.url.startswith("https://")
    x, options = np.arange(2**22, dtype=np.float32), {"verify": files / "ca", "transport": asked}

    async def awaited():
        async with opyard.AsyncClient(secure.url, **options) as yard:
            assert yard.transport == transport
            return await asyncio.gather(yard.ops.negative(x), yard.ops.negative(x[:3]))

    with opyard.connect(secure.url, **options) as yard:
        assert yard.transport == transport
        for length in (0, 3, 4093, 2**14, 2**22):
            np.testing.assert_array_equal(yard.ops.negative(x[:length]), -x[:length])
    for found in asyncio.run(awaited()):
        np.testing.assert_array_equal(found, -x[: len(found)])
    with pytest.raises(opyard.Unavailable, match="CERTIFICATE_VERIFY_FAILED"):
        opyard.connect(secure.url, transport=asked)


@pytest.mark.heavy
@pytest.mark.parametrize("way", ["http", "stream"])
@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
def test_a_caller_that_ends_its_tls_has_its_queued_call_dropped(gated, files, way, version):
    trust = ssl.create_default_context(cafile=files / "ca")
    trust.maximum_version = version
    with ThreadPoolExecutor(1) as thread, open_door("json", gated.url) as door:
        gated.open.clear()
        running = thread.submit(run, door, "test.gate", [0])
        eventually(lambda: gated.ran)
        with trust.wrap_socket(connect(gated.url), server_hostname="127.0.0.1") as connection:
            if way == "stream":
                connection.sendall(head("GET /v1/stream", UPGRADE))
                assert read_response(connection).status_code == 101
            connection.sendall(message(way, "POST /v1/ops/test.gate/run", args=[[1]]))
            gated.wait_for(1)
            connection.setblocking(False)
            with pytest.raises(ssl.SSLWantReadError):
                connection.unwrap()  # which sends the alert, as curl and Go do before they close
        gated.wait_for(0)
        gated.open.set()
        running.result()
    assert gated.ran.pop() == 0 and not gated.ran


@pytest.mark.heavy
def test_what_is_not_tls_is_hung_up_on(secure, files):
    trust = ssl.create_default_context(cafile=files / "ca")
    with connect(secure.url) as plain:
        plain.sendall(head("GET /healthz", {}))
        assert b"HTTP" not in rest_of(plain)
    with trust.wrap_socket(connect(secure.url), server_hostname="127.0.0.1") as connection:
        connection.sendall(head("GET /healthz", {}))
        assert read_response(connection).status_code == 200
        os.write(connection.fileno(), b"\x17\x03\x03\x00\x20" + bytes(32))  # a forged record
        with pytest.raises(ssl.SSLError, match="BAD_RECORD_MAC"):
            connection.recv(1)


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
