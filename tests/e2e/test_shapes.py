"""Each shape of credential, sent by curl to an origin that checks it and echoes its parts."""

import base64
import json
import os

import pytest
import yaml

from harness.keys import basic, new_key
from harness.origin import json_response
from harness.process import Process

HOST = "api.corp.test"
URL = f"https://{HOST}/v1/items"


def echo(request):
    """Returns the credential as it came, without its scheme, and decoded."""
    whole = request.headers.get("Authorization", "")
    scheme, _, bare = whole.partition(" ")
    parts = base64.b64decode(bare).decode().split(":") if scheme == "Basic" else []
    rest = [request.target, request.body.decode(), *request.headers.values()]
    words = "Bot Bearer Basic token admin x-oauth-basic"
    return json_response({"bare": bare, "parts": parts, "rest": rest, "words": words})


def service(origin, **keys):
    return {"hosts": [HOST], "upstream": origin.upstream, "allow": ["GET|POST /v1/**"], **keys}


def curl(gateway, *args):
    """The sandbox fails the test if a key shows in the output."""
    return json.loads(gateway.sandbox().run("curl", "-sS", *args).stdout)


def is_masked(text):
    """The padding of base64 says nothing about the key."""
    return set(text.rstrip("=")) == {"*"}


@pytest.mark.parametrize(
    ("inject", "expected"),
    [
        ({"header": "Authorization", "prefix": "Bot "}, lambda key: f"Bot {key}"),
        ({"basic": {"secret_in": "user"}}, lambda key: basic(key, "")),
        ({"basic": {"secret_in": "user", "password": "X"}}, lambda key: basic(key, "X")),
        ({"basic": {"user": "admin"}}, lambda key: basic("admin", key)),
    ],
    ids=["prefix", "user", "user-and-password", "password"],
)
def test_a_shape_replaces_the_sandboxs_own_credential(inject, expected, serve, start_origin, key):
    origin = start_origin([HOST], echo, [expected(key)])
    gateway = serve(service(origin, inject=inject))

    reply = curl(gateway, "--user", "stranger:theirs", URL)

    assert len(origin.seen) == 1 and not origin.rejected
    assert is_masked(reply["bare"])


@pytest.mark.parametrize(
    ("stored", "prefix", "public"),
    [
        (lambda key: f"Bot {key}", "", []),
        (lambda key: f"token {key}", "", []),
        (lambda key: basic("admin", key), "", ["admin"]),
        (lambda key: basic(key, "x-oauth-basic"), "", ["x-oauth-basic"]),
        (lambda key: basic(key, "").removeprefix("Basic "), "Basic ", [""]),
    ],
    ids=["bot", "token", "basic", "basic-user", "base64-alone"],
)
def test_a_key_stored_with_its_scheme_is_masked_bare(
    stored, prefix, public, start_gateway, start_origin, key
):
    origin = start_origin([HOST], echo, [prefix + stored(key)])
    api = service(origin, secret="key", inject={"header": "Authorization", "prefix": prefix})
    policy = {"secrets": {"key": {"env": "KEY"}}, "services": {"api": api}}

    reply = curl(start_gateway(policy, {"KEY": stored(key)}), URL)

    assert is_masked(reply["bare"])
    assert [part for part in reply["parts"] if not is_masked(part)] == public
    assert reply["words"] == "Bot Bearer Basic token admin x-oauth-basic"


def test_a_list_fills_each_place_and_a_401_fetches_each_secret(
    tmp_path, start_gateway, start_origin
):
    keys = {name: new_key() for name in ["mon-api", "mon-app", "mon-org"]}
    for name, value in keys.items():
        (tmp_path / name).write_text(value)
    origin = start_origin([HOST], echo, [keys["mon-app"]], header="X-App-Key")
    inject = [
        {"header": "X-Team-Key"},
        {"header": "X-App-Key", "secret": "mon-app"},
        {"query": "org", "secret": "mon-org"},
    ]
    api = service(origin, secret="mon-api", inject=inject, placeholder={"env": ["API", "APP"]})
    secrets = {name: {"command": ["cat", str(tmp_path / name)], "ttl": "1h"} for name in keys}
    gateway = start_gateway({"secrets": secrets, "services": {"api": api}})
    own = ["-H", "X-Team-Key: own", "-H", "X_App_Key: own", f"{URL}?org=own&page=2"]

    assert "rest" in curl(gateway, *own)

    [seen] = origin.seen
    assert seen.headers.get_all("X-Team-Key") == [keys["mon-api"]]
    assert seen.target == f"/v1/items?page=2&org={keys['mon-org']}"
    assert "own" not in seen.headers.values()
    assert gateway.sandbox().variable("APP") == "keystile-placeholder"
    assert len(gateway.exchanges(secret="mon-api,mon-app,mon-org")) == 1
    assert gateway.metric("secret_uses_total") == 3

    for name in keys:
        keys[name] = value = new_key()
        (tmp_path / name).write_text(value)
    origin.accepted = {keys["mon-app"]}
    assert curl(gateway, URL) == {"error": "wrong key"}
    gateway.process.until(lambda: len(gateway.audit("lease", action="read")) == 6, "new values")
    assert "rest" in curl(gateway, URL)
    assert origin.seen[-1].headers["X-Team-Key"] == keys["mon-api"]


@pytest.mark.parametrize(
    ("inject", "arguments", "expected"),
    [
        (["json", "/id", "/key"], ["--json", '{"n":1,"id":"own"}'], '{{"n":1,"id":"{}","key":"{}"}}'),
        (["form", "id", "key"], ["--data", "key=own&n=1"], "key={1}&n=1&id={0}"),
    ],
    ids=["json", "form"],
)
def test_a_body_takes_two_secrets_beside_a_header(
    inject, arguments, expected, start_gateway, start_origin
):
    env = {name: new_key() for name in "ABC"}
    origin = start_origin([HOST], echo, [f"Bearer {env['C']}"])
    kind, first, second = inject
    places = [{kind: first, "secret": "A"}, {kind: second, "secret": "B"}, {"secret": "C"}]
    policy = {
        "secrets": {name: {"env": name} for name in env},
        "services": {"api": service(origin, inject=places)},
    }

    assert "rest" in curl(start_gateway(policy, env), *arguments, URL)

    assert origin.seen[0].body.decode() == expected.format(env["A"], env["B"])


def test_reports_name_every_secret_of_a_list(tmp_path):
    def keystile(*args):
        with Process([os.environ["KEYSTILE_BIN"], *args], tmp_path) as process:
            return process.finish(check=False).stdout

    def write(name, *places, hosts=(HOST,)):
        secrets = {"a": {"env": "A", "hosts": list(hosts)}, "b": {"env": "B"}}
        api = {"hosts": [HOST], "inject": list(places), "allow": ["GET /v1/**"]}
        policy = {"version": 1, "secrets": secrets, "services": {"api": api}}
        (tmp_path / name).write_text(yaml.safe_dump(policy))

    a, b = {"header": "X-A", "secret": "a"}, {"header": "X-B", "secret": "b"}
    write("one.yaml", a)
    write("two.yaml", a, b)
    write("reordered.yaml", b, a)
    write("swapped.yaml", a | {"secret": "b"}, b | {"secret": "a"})
    write("looser.yaml", a, hosts=["*.corp.test"])

    explained = keystile("explain", "--policy", "two.yaml", "--json", "GET", URL)
    assert json.loads(explained)["secret"] == "a,b"
    assert "no change" in keystile("diff", "two.yaml", "reordered.yaml")
    assert "with the secret a,b" in keystile("diff", "one.yaml", "two.yaml")
    assert "widens: the secret has another source" in keystile("diff", "two.yaml", "swapped.yaml")
    assert "`hosts` of the secret `a`" in keystile("diff", "one.yaml", "looser.yaml")
