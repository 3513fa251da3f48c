"""Who can reach the coordinator. Every socket here is on the loopback address."""

import shutil
import socket
import subprocess

import pytest
from support import run_ranks

import mini_jax as jax
from mini_jax._sharding import admission
from mini_jax._xla import clients, cluster


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    """Two self-signed certificates, each its own authority, as arguments of `initialize`."""
    if not shutil.which("openssl"):
        pytest.skip("Making certificates needs openssl.")
    found = []
    for name in ("job", "stranger"):
        cert, key = (str(tmp_path_factory.mktemp(name) / file) for file in ("cert.pem", "key.pem"))
        request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1".split()
        names = ["-subj", f"/CN={name}", "-addext", f"subjectAltName=IP:127.0.0.1,URI:spiffe://{name}/worker"]
        subprocess.run([*request, *names, "-out", cert, "-keyout", key], check=True, capture_output=True)
        found.append({"mtls_cert_file": cert, "mtls_key_file": key, "mtls_ca_file": cert})
    return found


@pytest.fixture
def joined(monkeypatch):
    """Calls `initialize` with nothing behind it, and returns what jaxlib would be given."""

    def join(address, **options):
        monkeypatch.setattr(clients, "any_started", lambda: False)
        monkeypatch.setattr(cluster, "Membership", lambda *args: given.extend(args))
        given = []
        jax.distributed.initialize(address, 2, 0, initialization_timeout=0, **options)
        return given

    return join


def resolving_to(address, monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: [(socket.AF_INET, 0, 0, "", (address, 0))])


def test_the_coordinator_listens_where_it_is_told(joined, monkeypatch):
    resolving_to("127.0.0.1", monkeypatch)
    with pytest.warns(UserWarning, match="other machines cannot reach"):
        assert joined("node1:1234")[4] == "node1:1234"
    assert joined("node1:1234", coordinator_bind_address="localhost:99")[4] == "localhost:99"


def test_an_address_that_cannot_be_had(joined, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as other, pytest.raises(RuntimeError, match="in use"):
        joined(f"127.0.0.1:{other.getsockname()[1]}")
    with pytest.raises(ValueError, match="a host and a port"):
        joined("127.0.0.1:99999")
    monkeypatch.setattr(admission, "_refusal", lambda *_: OSError("Cannot assign requested address"))
    with pytest.raises(RuntimeError, match="coordinator_bind_address"):
        joined("127.0.0.1:1234")


def test_mistakes_in_credentials(joined, certificates, monkeypatch):
    job, stranger = certificates
    monkeypatch.setattr(cluster, "HAS_MUTUAL_TLS", False)
    for options, error, words in [
        ({"verify_secure_credentials": True}, ValueError, "also needs mtls_cert_file"),
        (job | {"mtls_ca_file": None}, ValueError, "also needs mtls_ca_file"),
        (job | {"mtls_ca_file": "nowhere.pem"}, FileNotFoundError, "mtls_ca_file"),
        (job | {"mtls_key_file": stranger["mtls_key_file"]}, ValueError, "its unencrypted key"),
        (job | {"mtls_peer_uri_prefix": "spiffe://job"}, ValueError, "must end with"),
        (job, NotImplementedError, "no mutual TLS"),
    ]:
        with pytest.raises(error, match=words):
            joined("127.0.0.1:1234", **options)


@pytest.mark.skipif(not cluster.HAS_MUTUAL_TLS, reason="This jaxlib has no mutual TLS.")
@pytest.mark.parametrize("peer", ["job", "stranger", "plain"])
def test_only_the_jobs_certificate_gets_in(peer, certificates):
    job, stranger = certificates
    other = {"job": job, "stranger": stranger | {"mtls_ca_file": job["mtls_ca_file"]}, "plain": {}}[peer]
    results = run_ranks(f"""
        import os, mini_jax as jax
        credentials = {[job, other]}[int(os.environ["JAX_PROCESS_ID"])]
        jax.distributed.initialize(initialization_timeout={60 if peer == "job" else 3}, **credentials)
        assert jax.device_count() == 4
    """)
    assert [done.returncode == 0 for done in results] == [peer == "job"] * 2, results[1].stderr
