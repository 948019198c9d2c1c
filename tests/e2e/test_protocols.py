"""Gemini's Interactions API, `git archive`, and a list under a rule on JSON."""

import json
import tarfile

import pytest

from harness.git import GITHUB_URL
from harness.origin import Response, json_response

HOST = "generativelanguage.googleapis.com"
USAGE = {"total_input_tokens": 7, "total_output_tokens": 20, "total_thought_tokens": 22}


def post(sandbox, url, value):
    return sandbox.run("curl", "--silent", "--json", json.dumps(value), url).stdout


def interactions(request):
    done = {"id": "i1", "status": "completed", "usage": USAGE}
    if not json.loads(request.body or "{}").get("stream"):
        return json_response(done)
    events = [
        {"event_type": "interaction.created", "interaction": {"id": "i1", "status": "in_progress"}},
        {"event_type": "step.delta", "index": 0, "delta": {"type": "text", "text": "Hi"}},
        {"event_type": "interaction.completed", "interaction": done},
    ]
    lines = (f"event: {it['event_type']}\ndata: {json.dumps(it)}\n\n".encode() for it in events)
    return Response(lines, 200, {"Content-Type": "text/event-stream"})


@pytest.fixture
def gemini(start_origin, serve, key):
    def gemini(preset):
        origin = start_origin([HOST], interactions, [key], "x-goog-api-key")
        limits = [{"tokens": 1_000_000}]
        return origin, serve({"preset": preset, "upstream": origin.upstream, "limits": limits})

    return gemini


def test_interactions_are_metered_and_may_not_reach_other_hosts(gemini):
    origin, gateway = gemini("gemini-interactions")
    sandbox = gateway.sandbox()

    def create(**members):
        call = {"model": "gemini-3.5-flash", "input": "Hi", **members}
        return post(sandbox, f"https://{HOST}/v1beta/interactions", call)

    assert json.loads(create())["usage"] == USAGE
    assert "interaction.completed" in create(stream=True)
    sandbox.run("curl", "--fail", f"https://{HOST}/v1beta/interactions/i1")
    assert "vendor_fetch" in create(environment="remote")
    assert "hooks.test" in create(webhook_config={"uris": ["https://hooks.test/"]})
    assert "reports no usage" in create(background=True)

    assert [record.get("tokens") for record in gateway.exchanges()] == [49, 49, None]
    assert len(origin.seen) == 3 and not origin.rejected


def test_the_released_preset_does_not_allow_them(gemini):
    origin, gateway = gemini("gemini")

    reply = post(gateway.sandbox(), f"https://{HOST}/v1beta/interactions", {"model": "m"})

    assert (json.loads(reply)["error"]["code"], origin.seen) == ("no_rule", [])


@pytest.mark.parametrize("fetch", [True, False])
def test_an_archive_is_a_fetch(git_host, remote, serve, fetch):
    """What git 2.44 and later send; older ones have no archives over HTTP."""
    remote("config", "http.uploadArchive", "true")
    rule = {"request": "ANY /acme/app.git/**", "git": {"fetch": fetch, "push": "refs/heads/x"}}
    service = {"preset": "github-git", "upstream": git_host.upstream, "allow": rule}
    sandbox = serve(service).sandbox()

    archive = ["git", "archive", "--remote", GITHUB_URL, "--output", "app.tar", "main"]
    client = sandbox.run(*archive, check=fetch)

    if fetch:
        with tarfile.open(sandbox.home / "app.tar") as tar:
            assert tar.getnames() == ["README"]
    else:
        assert "Keystile" in client.stderr and git_host.seen == []


@pytest.mark.parametrize(
    ("condition", "body", "code"),
    [
        ({"/op": "drop", "/db": "prod"}, [], None),
        ({"/op": "drop", "/db": "prod"}, [1, "drop", [2]], None),
        ({"/op": "drop", "/db": "prod"}, [{"op": "drop", "db": "dev"}, {"db": "prod"}], None),
        ({"/op": "drop", "/db": "prod"}, [{}, {"op": "drop", "db": "prod"}], "denied"),
        ({"/op": "drop"}, [[{"op": "drop"}]], "denied"),
        ({"/op": "drop"}, [{"OP": "drop"}], "unreadable_body"),
        ({"/0/op": "drop"}, [{}, {"op": "drop"}], None),
        # A server that wants an object finds no amount, and may take that for "all".
        ({"/amount": {"min": 100}}, [{"amount": 1}], "denied"),
    ],
)
def test_a_list_is_judged_by_its_items(api, serve, condition, body, code):
    deny = {"request": "POST /**", "json": condition}
    sandbox = serve(api.service | {"deny": deny}).sandbox()

    reply = json.loads(post(sandbox, "https://api.corp.test/v1/x", body))

    assert reply.get("error", {}).get("code") == code


def test_a_list_never_satisfies_an_allow_rule_on_keys(api, serve):
    allow = {"request": "POST /**", "json": {"/amount": {"max": 5}}}
    sandbox = serve(api.service | {"allow": allow}).sandbox()

    reply = json.loads(post(sandbox, "https://api.corp.test/v1/x", [{"amount": 1}]))

    assert reply["error"]["code"] == "no_rule"
