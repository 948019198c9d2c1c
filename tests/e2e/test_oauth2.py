"""Tokens from a real authorization server, and from stand-ins for GitHub and Google.

The stand-ins check each JWT's signature with openssl, and its claims against the published rules.
"""

import json
import time

import pytest

from harness.keys import basic, new_key
from harness.oauth2 import Provider, token_endpoint, verified
from harness.origin import Response, json_response
from harness.pki import KEY_FORMS
from harness.process import run, wait_for
from harness.sandbox import Sandbox

URL = "https://api.corp.test/v1/items"


class Anything:
    def __contains__(self, _):
        return True


def policy(api, source, **secrets):
    return {
        "secrets": {"token": source, **secrets},
        "services": {"api": api.service | {"secret": "token"}},
    }


def sent(origin):
    return origin.seen[-1].headers["Authorization"]


def call(sandbox, origin, url=URL):
    """Makes a request that must succeed without showing the token, which it returns."""
    output = sandbox.run("curl", "-sS", "--fail", url).stdout
    assert sent(origin).split()[1] not in output
    return sent(origin)


@pytest.mark.parametrize("method", ["basic", "post"])
def test_client_credentials(method, stack, tmp_path, api, start_gateway):
    api.origin.accepted = provider = Provider(stack, tmp_path, ttl=3600)
    oauth2 = {
        "token_url": provider.url,
        "revocation_url": f"{provider.url}/revocation",
        "client_id": f"agent:{method}",
        "client_secret": "client",
        "client_auth": method,
        "scopes": ["read"],
    }
    rules = policy(api, {"oauth2": oauth2}, client={"env": "CLIENT"})
    gateway = start_gateway(rules, {"CLIENT": provider.secret})

    token = call(gateway.sandbox(), api.origin)

    assert provider.introspect(token)["scope"] == "read"
    gateway.process.stop()
    assert token not in provider


def make_key(folder, form):
    """Returns the files of the private and the public key."""
    (home := folder / "key").mkdir()
    (home / "private.pem").write_text(run("openssl", *KEY_FORMS[form].split(), home=home))
    run("openssl", "pkey", "-in", "private.pem", "-pubout", "-out", "public.pem", home=home)
    return home / "private.pem", home / "public.pem"


def test_a_google_service_account_file(tmp_path, origin_ca, api, start_origin, start_gateway, key):
    private_key, public_key = make_key(tmp_path, "rsa-pkcs1")
    account = "agent@project.iam.example"

    def check(form):
        header, claims = verified(form.pop("assertion"), public_key)
        assert form == {"grant_type": "urn:ietf:params:oauth:grant-type:jwt-bearer"}
        assert header["kid"] == "key-1"
        assert claims == {"iss": account, "aud": url, "scope": "storage.read logging.write"}

    url = token_endpoint(start_origin, key, check)
    file = {
        "type": "service_account",
        "private_key_id": "key-1",
        "private_key": run("openssl", "pkey", "-in", private_key, home=private_key.parent),
        "client_email": account,
        "token_uri": url,
    }
    (tmp_path / "account.json").write_text(json.dumps(file, indent=2))
    oauth2 = {
        "jwt_bearer": {"private_key": "account"},
        "scopes": ["storage.read", "logging.write"],
        "ca_file": str(origin_ca.cert),
    }
    rules = policy(api, {"oauth2": oauth2}, account={"file": str(tmp_path / "account.json")})

    assert call(start_gateway(rules).sandbox(), api.origin) == f"Bearer {key}"


def test_jwt_bearer_with_a_bare_key(tmp_path, origin_ca, api, start_origin, start_gateway, key):
    private_key, public_key = make_key(tmp_path, "rsa-pkcs1")

    def check(form):
        _, claims = verified(form["assertion"], public_key)
        assert claims.pop("jti")
        assert claims == {"iss": "agent", "sub": "ops", "aud": url}
        assert (form["client_id"], form["scope"]) == ("agent", "read")

    url = token_endpoint(start_origin, key, check)
    oauth2 = {"token_url": url, "client_id": "agent", "scopes": "read"}
    oauth2 |= {"jwt_bearer": {"private_key": "pem", "subject": "ops"}}
    source = {"oauth2": oauth2 | {"ca_file": str(origin_ca.cert)}}
    gateway = start_gateway(policy(api, source, pem={"file": str(private_key)}))

    assert call(gateway.sandbox(), api.origin) == f"Bearer {key}"


def test_token_exchange(origin_ca, api, start_origin, start_gateway, key):
    subject = new_key()

    def check(form):
        assert form == {
            "grant_type": "urn:ietf:params:oauth:grant-type:token-exchange",
            "subject_token": subject,
            "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
            "requested_token_type": "urn:ietf:params:oauth:token-type:access_token",
            "audience": "crm",
        }

    oauth2 = {
        "token_url": token_endpoint(start_origin, key, check),
        "token_exchange": {"subject_token": "own", "requested_token_type": "access_token"},
        "audience": "crm",
        "ca_file": str(origin_ca.cert),
    }
    gateway = start_gateway(policy(api, {"oauth2": oauth2}, own={"env": "OWN"}), {"OWN": subject})

    assert call(gateway.sandbox(), api.origin) == f"Bearer {key}"


def test_a_github_app_serves_api_and_git_with_one_narrow_token(
    tmp_path, origin_ca, api, start_origin, start_gateway
):
    private_key, public_key = make_key(tmp_path, "rsa-pkcs1")
    git = start_origin(["git.corp.test"], lambda _: Response(b"0000"), [])
    minted = []

    def app(request):
        token = request.headers["Authorization"].removeprefix("Bearer ")
        assert request.headers["User-Agent"]
        if request.line == "DELETE /api/v3/installation/token":
            api.origin.accepted.remove(f"Bearer {token}")
            return Response(status=204)
        assert request.line == "POST /api/v3/app/installations/2/access_tokens"
        assert verified(token, public_key)[1] == {"iss": "1"}
        minted.append(json.loads(request.body))
        token = f"ghs_1_{new_key()}.{'x-_' * 160}"
        api.origin.accepted.add(f"Bearer {token}")
        git.accepted.add(basic("x-access-token", token))
        ends = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + 3600))
        return json_response({"token": token, "expires_at": ends}, 201)

    github = start_origin(["127.0.0.1"], app, [])
    github.accepted = Anything()
    source = {
        "app_id": 1,
        "installation_id": 2,
        "private_key": "pem",
        "repositories": ["${repo}"],
        "permissions": {"contents": "write"},
        "api_url": f"https://{github.upstream['address']}/api/v3",
        "ca_file": str(origin_ca.cert),
    }
    rules = policy(api, {"github_app": source, "per": "sandbox"}, pem={"file": str(private_key)})
    rules["services"]["git"] = {
        "hosts": ["git.corp.test"],
        "secret": "token",
        "inject": {"basic": "x-access-token"},
        "upstream": git.upstream,
        "allow": ["GET /acme/${repo}.git/**"],
    }
    rules["roles"] = {"coder": {"services": ["api", "git"], "params": ["repo"]}}
    gateway = start_gateway(rules)
    create = ["create", "--role", "coder", "--name", "one", "--param", "repo=app", "--format=shell"]
    sandbox = Sandbox(tmp_path, gateway.command("sandbox", *create, "--admin", gateway.admin))

    token = call(sandbox, api.origin)
    call(sandbox, git, "https://git.corp.test/acme/app.git/info/refs")
    assert minted == [{"repositories": ["app"], "permissions": {"contents": "write"}}]

    gateway.command("sandbox", "revoke", "one", "--admin", gateway.admin)
    wait_for(lambda: token not in api.origin.accepted, "the token's revocation")
