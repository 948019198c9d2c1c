"""Strict verifiers accept the gateway's certificates, under its own CA and under imported ones."""

import re

import pytest

from harness.agent import Agent
from harness.gateway import Gateway
from harness.origin import Origin, Response
from harness.pki import make_ca
from harness.sandbox import CLIENTS

URL = "https://api.corp.test/v1/items"
# Repeated attributes, as in a directory's CA: a leaf must name its issuer byte for byte.
SUBJECT = "/DC=test/DC=corp/OU=Security/OU=Agents/CN=Corp"

VERIFIERS = [
    ["curl", "-sS", "--fail", URL],
    ["python", CLIENTS / "get.py", "requests", URL],
    ["node", CLIENTS / "get.mjs", "fetch", URL],
    ["java", CLIENTS / "Get.java", "HttpClient", URL],
    # Go's verifier. gh wants some token before it makes any call.
    ["env", "GH_TOKEN=none", "gh", "api", URL],
]


def assert_verifies(gateway, origin, root):
    """openssl trusts `root` alone; the other clients trust what `keystile env` gives them."""
    sandbox = gateway.sandbox()
    handshake = sandbox.run(
        *["openssl", "s_client", "-showcerts"],
        *["-proxy", gateway.proxy, "-connect", "api.corp.test:443"],
    )
    chain = re.findall(r"(?s)-----BEGIN CERT.*?END CERTIFICATE-----\n", handshake.stdout)
    (sandbox.home / "leaf.pem").write_text(chain[0])
    (sandbox.home / "chain.pem").write_text("".join(chain))
    verify = sandbox.run(
        *["openssl", "verify", "-x509_strict", "-purpose", "sslserver", "-auth_level", "2"],
        *["-verify_hostname", "api.corp.test", "-trusted", root, "-untrusted", "chain.pem"],
        "leaf.pem",
    )
    assert verify.stdout == "leaf.pem: OK\n"

    for command in VERIFIERS:
        sandbox.run(*command)
    assert origin.lines() == ["GET /v1/items"] * len(VERIFIERS)
    assert origin.rejected == []


def test_own_ca(api, serve):
    gateway = serve(api.service)

    assert_verifies(gateway, api.origin, gateway.state / "ca.pem")


@pytest.mark.parametrize(
    ("key_form", "label"), [("rsa-pkcs1", "RSA PRIVATE KEY"), ("ec-sec1", "EC PRIVATE KEY")]
)
def test_imported_root(key_form, label, api, serve, tmp_path):
    root = make_ca(tmp_path, SUBJECT, key_form)
    assert f"BEGIN {label}" in root.key.read_text()

    gateway = serve(api.service, flags=["--ca-cert", root.cert, "--ca-key", root.key])

    assert_verifies(gateway, api.origin, root.cert)


def test_imported_intermediate(api, serve, tmp_path):
    root = make_ca(tmp_path, f"{SUBJECT} root", "rsa-pkcs1")
    intermediate = make_ca(tmp_path, f"{SUBJECT} gateways", issuer=root)
    chain = tmp_path / "chain.pem"
    chain.write_text(intermediate.cert.read_text() + root.cert.read_text())

    gateway = serve(api.service, flags=["--ca-cert", chain, "--ca-key", intermediate.key])

    assert_verifies(gateway, api.origin, root.cert)


def test_a_replaced_ca_does_not_come_back_as_a_root_through_our_own_bundle(
    start_gateway, stack, key, tmp_path
):
    state, old = tmp_path / "state", make_ca(tmp_path, "/CN=Old")
    with Gateway(
        tmp_path, {"services": {}}, {}, ["--ca-cert", old.cert, "--ca-key", old.key], state=state
    ):
        pass
    impostor = stack.enter_context(Origin(old, ["api.corp.test"], lambda _: Response(), []))
    upstream = {"address": impostor.upstream["address"]}
    api = {"hosts": "api.corp.test", "secret": "key", "allow": "GET /**", "upstream": upstream}
    policy = {"secrets": {"key": {"env": "REAL_KEY"}}, "services": {"api": api}}
    env = {"REAL_KEY": key, "SSL_CERT_FILE": str(state / "ca-bundle.pem")}

    assert Agent(start_gateway(policy, env, state=state)).get("/") == "upstream_untrusted"
    assert impostor.seen == []
