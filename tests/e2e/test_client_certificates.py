"""Sandboxes that log in by client certificate, and the gateway's own certificate as a client."""

import json
import socket
import ssl
import time
from contextlib import closing
from http.client import HTTPResponse
from types import SimpleNamespace

import pytest

from harness.agent import Agent
from harness.pki import make_ca, make_client, make_leaf
from harness.process import Process
from harness.servers import nginx

SPIFFE = "spiffe://corp.test/agents"


@pytest.fixture
def mesh(tmp_path, start_gateway, origin_ca, api, key):
    """A gateway with TLS on its proxy port, whose role `agent` takes certificates of `ca`."""
    ca, leaf = make_ca(tmp_path, "/CN=Mesh"), make_leaf(origin_ca, ["127.0.0.1"])
    home = tmp_path / "client"
    home.mkdir()

    def role(**name):
        return {"services": ["api"], "identify": {"certificate": {"ca_file": "ca.pem", **name}}}

    policy = {
        "secrets": {"key": {"env": "REAL_KEY"}},
        "services": {"api": {"secret": "key", **api.service}},
        "roles": {
            "agent": role(uri=f"{SPIFFE}/*"),
            "host": role(dns="*.vm.corp.test"),
            "named": role(common_name="build-*"),
        },
    }
    flags = ["--tls-cert", leaf.cert, "--tls-key", leaf.key]
    gateway = start_gateway(policy, {"REAL_KEY": key}, flags, files={"ca.pem": ca.cert.read_text()})

    def curl(certificate, *more):
        argv = ["curl", "-s", "-o/dev/null", "-w", "%{http_connect} %{http_code}"]
        argv += ["--proxy", f"https://{gateway.proxy}", "--proxy-cacert", origin_ca.cert]
        if certificate:
            argv += ["--proxy-cert", certificate.cert, "--proxy-key", certificate.key]
        argv += ["--cacert", gateway.state / "ca.pem", *more, "https://api.corp.test/v1/items"]
        return Process(argv, home).finish(check=False).stdout

    return SimpleNamespace(gateway=gateway, ca=ca, curl=curl, home=home)


def svid(issuer, *paths, **options):
    return make_client(issuer, "workload", [f"URI:{SPIFFE}/{path}" for path in paths], **options)


def test_each_name_is_a_sandbox_of_its_own_whatever_certificate_has_it(mesh, api, tmp_path):
    intermediate = make_ca(tmp_path, "/CN=Intermediate", issuer=mesh.ca)
    renewed = svid(intermediate, "one")
    renewed.cert.write_text(renewed.cert.read_text() + intermediate.cert.read_text())
    by_dns = make_client(mesh.ca, "x", ["DNS:A.vm.corp.test"])
    certificates = [svid(mesh.ca, "one"), renewed, svid(mesh.ca, "two"), by_dns, make_client(mesh.ca, "build-7")]

    assert [mesh.curl(it) for it in certificates] == ["200 200"] * 5

    records = mesh.gateway.exchanges()
    assert [it["sandbox"] for it in records] == [
        *(f"agent:certificate:{SPIFFE}/{name}" for name in ("one", "one", "two")),
        "host:certificate:a.vm.corp.test",
        "named:certificate:build-7",
    ]
    assert len({it["sandbox_id"] for it in records}) == 4
    assert api.origin.rejected == []
    mesh.gateway.command("sandbox", "revoke", records[0]["sandbox"], "--admin", mesh.gateway.admin)
    assert [mesh.curl(it) for it in certificates[:3]] == ["407 000", "407 000", "200 200"]


def test_a_bad_certificate_reaches_nothing_and_is_recorded(mesh, api, tmp_path):
    token = mesh.gateway.api("POST", "/v1/sandboxes", {"role": "agent"})["token"]
    login = ["--proxy-user", f"x:{token}"]
    foreign = svid(make_ca(tmp_path, "/CN=Mesh"), "one")
    cases = [
        (None, [], "needs a client certificate"),
        (foreign, [], "not from a CA that a role names"),
        (foreign, login, "not from a CA that a role names"),
        (svid(mesh.ca, "one", seconds=-60), [], "has expired"),
        (svid(mesh.ca, "one/deeper"), [], "no role accepts the name"),
        (svid(mesh.ca, "one", "two"), [], "no role accepts the name"),
        (make_leaf(mesh.ca, ["a.vm.corp.test"]), [], "not meant for clients"),
        (make_client(mesh.ca, "build-7", [f"URI:{SPIFFE}/one"]), [], "matches two roles"),
        (make_client(mesh.ca, "build-7"), login, "matches two roles"),
    ]

    for certificate, more, reason in cases:
        assert mesh.curl(certificate, *more) == "407 000"
        assert reason in mesh.gateway.audit("request", code="unauthenticated")[-1]["message"]

    assert api.origin.seen == []
    assert mesh.curl(None, *login) == "200 200"


@pytest.mark.parametrize("cause", ["expiry", "another CA"])
def test_an_open_connection_ends_with_its_certificate(cause, mesh, origin_ca, tmp_path, api):
    end = time.time() + (8 if cause == "expiry" else 3600)
    certificate = svid(mesh.ca, "one", seconds=end - time.time())
    context = ssl.create_default_context(cafile=origin_ca.cert)
    context.load_cert_chain(certificate.cert, certificate.key)
    host, port = mesh.gateway.proxy.split(":")

    with context.wrap_socket(socket.create_connection((host, port)), server_hostname=host) as proxy:

        def status(request):
            proxy.sendall(f"{request} HTTP/1.1\r\nHost: keystile.internal\r\n\r\n".encode())
            with HTTPResponse(proxy, method=request.split()[0]) as response:
                response.begin()
                return response.status, b"" if request.startswith("CONNECT") else response.read()

        assert status("CONNECT keystile.internal:80")[0] == 200
        assert json.loads(status("GET /v1/self")[1])["role"] == "agent"
        if cause == "another CA":
            mesh.gateway.reload("ca.pem", make_ca(tmp_path, "/CN=Mesh").cert.read_text())
        mesh.gateway.process.until(lambda: status("GET /v1/self")[0] == 403, "a refusal")
        assert cause != "expiry" or time.time() > end - 2


def test_the_gateway_shows_its_own_renewed_certificate_without_a_restart(tmp_path, origin_ca, serve):
    ca = make_ca(tmp_path, "/CN=Clients")
    first, second = make_client(ca, "first"), make_client(ca, "second")
    settings = f"ssl_client_certificate {ca.cert}; ssl_verify_client on; add_header Seen $ssl_client_s_dn;"
    with nginx(origin_ca, tmp_path, settings) as server:
        files = {"client_cert": str(first.cert), "client_key": str(first.key)}
        gateway = serve({"hosts": "api.corp.test", "upstream": server.upstream | files, "allow": ["GET /**"]})

        def seen():
            with closing(Agent(gateway).connect()) as connection:
                connection.request("GET", "/")
                return connection.getresponse().getheader("Seen")

        assert seen() == "CN=first"
        second.cert.replace(first.cert)
        gateway.process.expect("does not go with")
        assert seen() == "CN=first"
        second.key.replace(first.key)
        gateway.process.until(lambda: seen() == "CN=second", "the new certificate")
