"""Rules on what a request does, with real git, the official MCP SDK and gh."""

import json
import re
from pathlib import Path

import pytest

from harness.git import GITHUB_URL, clone_and_commit
from harness.origin import json_response
from harness.pki import make_leaf
from harness.process import Process, free_port
from harness.sandbox import CLIENTS

AGENT_BRANCHES = {"request": "ANY /acme/app.git/**", "git": {"push": ["refs/heads/agent/**"]}}


def peak_mib(gateway):
    status = Path(f"/proc/{gateway.process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) / 1024


@pytest.fixture
def git_gateway(git_host, serve):
    def start(**keys):
        service = {"preset": "github-git", "upstream": git_host.upstream}
        return serve(service | {"also_allow": [AGENT_BRANCHES]} | keys)

    return start


def test_100_mib_go_to_an_agent_branch_and_not_to_main(git_gateway, remote):
    gateway = git_gateway()
    sandbox = gateway.sandbox()
    sandbox.run("git", "config", "--global", "core.compression", "0")
    clone_and_commit(sandbox, 100 << 20)
    refs, peak = remote("show-ref"), peak_mib(gateway)

    for targets in (["HEAD:main"], ["HEAD:agent/one", "HEAD:main"]):
        refused = sandbox.run("git", "-C", "app", "push", "origin", *targets, check=False)
        assert refused.status == 1
        assert re.search(r"remote rejected.*main.*Keystile.*refs/heads/agent/\*\*", refused.stderr)
        assert remote("show-ref") == refs

    sandbox.run("git", "-C", "app", "push", "origin", "HEAD:agent/fix")

    head = sandbox.run("git", "-C", "app", "rev-parse", "HEAD").stdout
    assert remote("rev-parse", "agent/fix") == head
    assert gateway.exchanges(method="POST")[-1]["bytes_up"] > 100 << 20
    assert peak_mib(gateway) - peak < 25

    deletion = sandbox.run("git", "-C", "app", "push", "origin", ":agent/fix", check=False)
    assert "Keystile" in deletion.stderr
    assert remote("rev-parse", "agent/fix") == head


def test_the_leak_guard_passes_this_source_and_stops_a_key(git_gateway, remote):
    gateway = git_gateway(leak_guard="refuse")
    sandbox = gateway.sandbox()
    sandbox.run("git", "clone", GITHUB_URL)
    project = Path(__file__).parents[2]
    # The published signatures that the SigV4 tests check are made with AWS's sample key.
    sources = ["src", "docs", "deploy", "policy-examples", "scripts", "bench", "README.md"]
    copy = 'tar -C "$0" --exclude src/secrets/sigv4/tests -c "$@" | tar -C app -x'
    sandbox.run("sh", "-c", copy, project, *sources)

    def push():
        sandbox.run("git", "-C", "app", "add", ".")
        sandbox.run("git", "-C", "app", "-c", "user.name=t", "-c", "user.email=t@t", "commit", "-m.")
        return sandbox.run("git", "-C", "app", "push", "origin", "HEAD:agent/x", check=False)

    assert push().status == 0
    assert gateway.audit("leak") == []
    pushed = remote("rev-parse", "agent/x")

    (sandbox.home / "app/.env").write_text("TOKEN=ghp" + "_" + "aB3dE6" * 6 + "\n")
    refused = push()

    assert "github_token" in refused.stderr
    assert [record["kind"] for record in gateway.audit("leak")] == ["github_token"]
    assert remote("rev-parse", "agent/x") == pushed


@pytest.fixture
def mcp(stack, tmp_path, origin_ca, key, serve):
    """Starts the server with a transport, and a gateway in front of it."""

    def start(transport):
        port, leaf = free_port(), make_leaf(origin_ca, ["mcp.corp.test"])
        script = CLIENTS.parent / "servers/mcp_server.py"
        home = tmp_path / "server"
        home.mkdir()
        argv = ["python", script, str(port), leaf.cert, leaf.key, transport]
        server = stack.enter_context(Process(argv, home, {"KEY": key}))
        server.expect("Uvicorn running")
        tools = {"tools": ["search_*", "get_issue"], "arguments": {"owner": "acme"}}
        service = {
            "hosts": "mcp.corp.test",
            "upstream": {"address": f"127.0.0.1:{port}", "ca_file": str(origin_ca.cert)},
            "allow": [{"request": "GET|POST|DELETE /{mcp,sse,messages/}", "mcp": tools}],
        }
        return server, serve(service).sandbox()

    return start


@pytest.mark.parametrize(
    ("transport", "mode"), [("events", "auto"), ("events", "legacy"), ("json", "legacy")]
)
def test_the_mcp_sdk_sees_and_calls_only_permitted_tools(transport, mode, mcp):
    server, sandbox = mcp(transport)
    calls = ["delete_repo:acme", "get_issue:other", "search_issues:acme"]

    client = sandbox.run("python", CLIENTS / "mcp_client.py", mode, *calls)

    report = json.loads(client.stdout)
    assert report["tools"] == ["search_issues", "get_issue"]
    unlisted, other_owner, permitted = report["results"]
    assert unlisted[0] and "Keystile" in unlisted[1] and "delete_repo" in unlisted[1]
    assert other_owner[0] and "Keystile" in other_owner[1]
    assert permitted == [False, "3 issues of acme"]
    assert re.findall(r"called (\w+)", server.stdout) == ["search_issues"]


def test_the_2024_transport_lists_only_permitted_tools(mcp):
    _, sandbox = mcp("sse")

    client = sandbox.run("python", CLIENTS / "mcp_client.py", "sse", "get_issue:acme")

    assert json.loads(client.stdout) == {
        "tools": ["search_issues", "get_issue"],
        "results": [[False, "an issue of acme"]],
    }


def test_gh_runs_a_query_and_is_refused_a_mutation(start_origin, serve, key):
    data = {"viewer": {"login": "agent"}, "repository": {"name": "app"}}
    origin = start_origin(
        ["api.github.com"], lambda _: json_response({"data": data}), [f"Bearer {key}"]
    )
    sandbox = serve({"preset": "github-graphql", "upstream": origin.upstream}).sandbox()

    view = sandbox.run("gh", "repo", "view", "acme/app", "--json", "name", "--jq", ".name")
    query = sandbox.run("gh", "api", "graphql", "-f", "query={ viewer { login } }")
    star = 'query=mutation { viewer: addStar(input: {starrableId: "1"}) { clientMutationId } }'
    mutation = sandbox.run("gh", "api", "graphql", "-f", star, check=False)

    assert view.stdout == "app\n"
    assert json.loads(query.stdout)["data"]["viewer"]["login"] == "agent"
    assert mutation.status != 0
    assert "Keystile egress gateway refused" in mutation.stderr + mutation.stdout
    assert origin.lines() == ["POST /graphql"] * 2
