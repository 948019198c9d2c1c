"""General HTTP clients, set up by `keystile env` alone."""

import json
import random

import pytest

from harness.sandbox import CLIENTS

CURL = 'curl -sS -H "Authorization: Bearer $API_KEY" -w "\\n%{http_code}\\n" "$@"'

# Each takes a URL, sends the placeholder, and prints the body and then the status.
GET = {
    "curl-http1.1": ["sh", "-c", CURL, "sh", "--http1.1"],
    "curl-http2": ["sh", "-c", CURL, "sh", "--http2"],
    "requests": ["python", CLIENTS / "get.py", "requests"],
    "httpx": ["python", CLIENTS / "get.py", "httpx"],
    "node-fetch": ["node", CLIENTS / "get.mjs", "fetch"],
    "node-https": ["node", CLIENTS / "get.mjs", "https"],
    "java-HttpClient": ["java", CLIENTS / "Get.java", "HttpClient"],
    "java-HttpURLConnection": ["java", CLIENTS / "Get.java", "HttpURLConnection"],
}


def get(sandbox, client, url):
    body, status = sandbox.run(*GET[client], url).stdout.strip().rsplit("\n", 1)
    return int(status), json.loads(body)


@pytest.mark.parametrize("client", GET)
def test_call_gets_the_key_and_the_echo_is_masked(client, api, serve, key):
    gateway = serve(api.service)

    status, body = get(gateway.sandbox(), client, "https://api.corp.test/v1/items?page=private")

    assert (status, body["ok"]) == (200, True)
    assert key not in body["echo"]
    [seen] = api.origin.seen
    assert seen.line == "GET /v1/items?page=private"
    assert seen.headers["Host"] == "api.corp.test"
    assert seen.headers.get_all("Authorization") == [f"Bearer {key}"]
    [record] = gateway.exchanges(host="api.corp.test", method="GET", path="/v1/items")
    assert (record["rule"], record["secret"], record["status"]) == ("api.allow[0]", "key", 200)
    assert record["masked"] == 1
    assert "private" not in json.dumps(record)


@pytest.mark.parametrize("client", GET)
def test_client_can_read_why_an_unlisted_host_is_refused(client, api, serve):
    gateway = serve(api.service)

    status, body = get(gateway.sandbox(), client, "https://other.corp.test/v1/items")

    assert (status, body["error"]["code"]) == (403, "no_rule")
    assert "Keystile" in body["error"]["message"]
    [record] = gateway.audit("request", host="other.corp.test", verdict="deny", code="no_rule")
    assert record["id"] == body["error"]["request_id"]
    assert api.origin.seen == []


def test_deny_rule_gives_its_name_and_message(api, serve):
    gateway = serve(api.service)

    status, body = get(gateway.sandbox(), "curl-http2", "https://api.corp.test/v1/admin")

    assert (status, body["error"]["code"], body["error"]["rule"]) == (403, "denied", "api.no-admin")
    assert "Admins only" in body["error"]["message"]
    assert len(gateway.audit("request", verdict="deny", rule="api.no-admin")) == 1
    assert api.origin.seen == []


def test_placeholder_alone_is_worth_nothing(api, serve):
    gateway = serve(api.service | {"allow": [{"request": "GET /v1/**", "auth": "keep"}]})
    sandbox = gateway.sandbox()

    status, _ = get(sandbox, "curl-http1.1", "https://api.corp.test/v1/items")

    assert status == 401
    [seen] = api.origin.rejected
    assert seen.headers["Authorization"] == f"Bearer {sandbox.variable('API_KEY')}"


@pytest.mark.parametrize("version", ["1.1", "2"])
def test_curl_uploads_in_the_version_it_asked_for(version, api, serve):
    gateway = serve(api.service)
    sandbox = gateway.sandbox()
    content = random.Random(1).randbytes(3 << 20)
    (sandbox.home / "upload").write_bytes(content)

    curl = sandbox.run(
        *["curl", "-sS", "--fail", f"--http{version}", "--data-binary", "@upload"],
        *["-o", "response", "-w", "%{http_version}", "https://api.corp.test/v1/files"],
    )

    assert curl.stdout == version
    [seen] = api.origin.seen
    assert seen.body == content
    [record] = gateway.exchanges()
    assert record["bytes_up"] == len(content)
    assert record["bytes_down"] == (sandbox.home / "response").stat().st_size


def test_env_formats_hold_the_same_variables(api, serve):
    gateway = serve(api.service)

    as_json = json.loads(gateway.env("--format", "json"))
    as_docker = dict(line.split("=", 1) for line in gateway.env("--format", "docker").splitlines())
    exported = gateway.sandbox().run("env", "-0").stdout.split("\0")[:-1]
    as_shell = dict(entry.split("=", 1) for entry in exported)

    assert as_json["HTTPS_PROXY"] == as_json["https_proxy"] == f"http://{gateway.proxy}"
    assert as_docker == as_json
    assert as_json.items() <= as_shell.items()
