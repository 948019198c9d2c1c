"""OAuth2 clients that authenticate with a JWT: against oidc-provider, and a stand-in for Entra."""

import base64
import hashlib
import os
import ssl
import time
import uuid

import pytest

from harness.agent import Agent
from harness.keys import new_key
from harness.oauth2 import Provider, token_endpoint, verified
from harness.pki import make_ca
from harness.process import Process, run, wait_for

ASSERTION_TYPE = "urn:ietf:params:oauth:client-assertion-type:jwt-bearer"
CLIENT_ID = "97e0a5b7-0000-4000-8000-5f77d35c6e05"


def policy(api, oauth2, options={}, **secrets):
    return {
        "secrets": {"token": {"oauth2": oauth2, **options}, **secrets},
        "services": {"api": api.service | {"secret": "token"}},
    }


def public_key(certificate):
    home = certificate.key.parent
    run("openssl", "pkey", "-in", certificate.key, "-pubout", "-out", "public.pem", home=home)
    return home / "public.pem"


@pytest.mark.parametrize("key_form", ["rsa-pkcs1", "ec-pkcs8"])
def test_private_key_jwt_for_two_grants_and_a_revocation(
    key_form, stack, tmp_path, api, start_gateway
):
    own = make_ca(tmp_path, "/CN=agent", key_form)
    provider = Provider(stack, tmp_path, 3600, {"CLIENT_PUBLIC_KEY": str(public_key(own))})
    api.origin.accepted = provider
    client = {"token_url": provider.url, "client_id": "agent:key"}
    client["client_assertion"] = {"private_key": "pem"}
    revocable = client | {"revocation_url": f"{provider.url}/revocation"}
    rules = policy(api, revocable, pem={"file": str(own.key)}, seed={"env": "SEED"})
    rules["secrets"]["user"] = {"oauth2": client | {"refresh_token": "seed"}, "ttl": "1s"}
    rules["services"]["api"]["allow"] = "GET /v1/app"
    rules["services"]["user"] = api.service | {"secret": "user", "allow": "GET /v1/user"}
    gateway = start_gateway(rules, {"SEED": provider.refresh_token})

    assert [Agent(gateway).get(path) for path in ["/v1/app", "/v1/user"]] == ["200"] * 2

    app, user = (request.headers["Authorization"] for request in api.origin.seen)
    assert provider.introspect(user)["sub"] == "alice"
    # The server refuses a `jti` that it has seen.
    wait_for(lambda: provider.refreshes >= 2, "a second refresh")
    assert app in provider
    gateway.process.stop()
    assert app not in provider
    assert provider.refusals == 0


@pytest.mark.parametrize("layout", ["two files", "one file, chain first"])
def test_an_entra_certificate(layout, tmp_path, origin_ca, api, start_origin, start_gateway, key):
    root = make_ca(tmp_path, "/CN=Root")
    own = make_ca(tmp_path, "/CN=agent", "rsa-pkcs1", root)
    digest = hashlib.sha256(ssl.PEM_cert_to_DER_cert(own.cert.read_text())).digest()
    thumbprint = base64.urlsafe_b64encode(digest).decode().rstrip("=")

    def check(form):
        header, claims = verified(form.pop("client_assertion"), public_key(own), "PS256")
        assert header == {"alg": "PS256", "typ": "JWT", "x5t#S256": thumbprint}
        assert uuid.UUID(jti := claims.pop("jti")).version == 4
        assert jti == str(uuid.UUID(jti))
        assert time.time() - 300 < claims.pop("nbf") <= time.time()
        assert claims == {"iss": CLIENT_ID, "sub": CLIENT_ID, "aud": url}
        assert form == {
            "grant_type": "client_credentials",
            "client_id": CLIENT_ID,
            "client_assertion_type": ASSERTION_TYPE,
            "scope": "https://graph.corp.test/.default",
        }

    url = token_endpoint(start_origin, key, check)
    oauth2 = {"token_url": url, "client_id": CLIENT_ID, "ca_file": str(origin_ca.cert)}
    oauth2 |= {"scopes": "https://graph.corp.test/.default"}
    if layout == "two files":
        assertion = {"private_key": "pem", "certificate": "cert"}
        secrets = {"pem": {"file": str(own.key)}, "cert": {"file": str(own.cert)}}
    else:
        text = "".join(file.read_text() for file in [root.cert, own.cert, own.key])
        (both := tmp_path / "both.pem").write_text("\ufeffBag Attributes\n" + text, newline="\r\n")
        assertion, secrets = {"private_key": "pem"}, {"pem": {"file": str(both)}}
    gateway = start_gateway(policy(api, oauth2 | {"client_assertion": assertion}, **secrets))

    assert Agent(gateway).get("/v1/items") == "200"


def test_another_key_s_certificate_is_named_as_the_fault(tmp_path, api, start_gateway):
    own, other = (make_ca(tmp_path, "/CN=agent") for _ in range(2))
    oauth2 = {"token_url": "http://127.0.0.1:9/token", "client_id": CLIENT_ID}
    oauth2["client_assertion"] = {"private_key": "pem", "certificate": "cert"}
    secrets = {"pem": {"file": str(own.key)}, "cert": {"file": str(other.cert)}}
    gateway = start_gateway(policy(api, oauth2, **secrets))

    assert Agent(gateway).get("/v1/items") == "secret_unavailable"
    gateway.process.expect("the certificate is not that of the private key")


@pytest.mark.parametrize("place", ["token_file", "token"])
def test_workload_identity_sends_the_latest_token(
    place, tmp_path, origin_ca, api, start_origin, start_gateway, key
):
    (file := tmp_path / "federated-token").write_text(f"{(first := new_key())}\n")
    subject, forms = new_key(), []
    oauth2 = {
        "token_url": token_endpoint(start_origin, key, forms.append),
        "client_id": CLIENT_ID,
        "client_assertion": {place: str(file) if place == "token_file" else "federated"},
        "token_exchange": {"subject_token": "subject"},
        "ca_file": str(origin_ca.cert),
    }
    secrets = {"subject": {"env": "SUBJECT"}, "federated": {"file": str(file)}}
    gateway = start_gateway(policy(api, oauth2, {"ttl": "1s"}, **secrets), {"SUBJECT": subject})
    assert Agent(gateway).get("/v1/items") == "200"
    assert forms[0]["client_assertion"] == first
    assert forms[0]["client_assertion_type"] == ASSERTION_TYPE
    assert (forms[0]["client_id"], forms[0]["subject_token"]) == (CLIENT_ID, subject)

    (tmp_path / "next").write_text(second := new_key())
    (tmp_path / "next").rename(file)

    wait_for(lambda: forms[-1]["client_assertion"] == second, "the new token")


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ("client_assertion: { token: k }", "needs a `client_id`"),
        ("client_id: a, client_secret: k, client_assertion: { token: k }", "takes the place of"),
        ("client_id: a, client_assertion: {}", "exactly one of"),
        ("client_id: a, client_assertion: { token: k, private_key: k }", "exactly one of"),
        ("client_id: a, client_assertion: { token: k, key_id: x }", "`private_key` only"),
        ("client_id: a, client_assertion: { private_key: k, algorithm: HS256 }", "`PS256`"),
        ("client_id: a, client_assertion: { private_key: nope }", "a name from `secrets`"),
    ],
)
def test_check_names_a_mistake(settings, error, tmp_path):
    (home := tmp_path / "project").mkdir()
    oauth2 = f"{{ token_url: 'https://id.corp.test/token', {settings} }}"
    text = f"version: 1\nsecrets:\n  k: {{ env: K }}\n  t: {{ oauth2: {oauth2} }}\n"
    (home / "keystile.yaml").write_text(text)

    check = Process([os.environ["KEYSTILE_BIN"], "check"], home).finish(check=False)

    assert check.status != 0
    assert error in check.stdout + check.stderr
