"""git and gh through the GitHub presets."""

import re

import pytest

from harness.git import GITHUB_URL, PUSH_RULES, clone_and_commit
from harness.origin import json_response


def test_git_clones(git_host, serve):
    gateway = serve({"preset": "github-git", "upstream": git_host.upstream})
    sandbox = gateway.sandbox()

    sandbox.run("git", "clone", GITHUB_URL)

    assert (sandbox.home / "app/README").read_text() == "hello\n"
    assert git_host.rejected == []
    assert git_host.lines()[-1] == "POST /acme/app.git/git-upload-pack"
    assert git_host.seen[0].headers["Git-Protocol"] == "version=2"
    records = gateway.exchanges(host="github.com", secret="key")
    assert [record["status"] for record in records] == [200] * len(git_host.seen)


# Past its buffer, git probes first and then sends a body of unknown length.
@pytest.mark.parametrize("size", [100, 5 << 20], ids=["small", "chunked"])
@pytest.mark.parametrize("scheme", ["http", "socks5h"])
def test_git_pushes(size, scheme, git_host, remote, serve):
    service = {"preset": "github-git", "upstream": git_host.upstream, "also_allow": PUSH_RULES}
    gateway = serve(service)
    sandbox = gateway.sandbox()
    clone_and_commit(sandbox, size)
    variables = [f"https_proxy={scheme}://{gateway.proxy}", "GIT_TRACE_CURL=1"]

    git = sandbox.run("env", *variables, "GIT_TRACE_CURL_NO_DATA=1", "git", "-C", "app", "push")

    # Over HTTP/2, a large push hangs now and then.
    assert set(re.findall(r"Send header: POST \S+ (\S+)", git.stderr)) == {"HTTP/1.1"}
    assert (
        remote("rev-parse", "main") == sandbox.run("git", "-C", "app", "rev-parse", "HEAD").stdout
    )
    assert git_host.rejected == []
    record = gateway.exchanges(path="/acme/app.git/git-receive-pack")[-1]
    assert record["bytes_up"] == len(git_host.seen[-1].body) > size


def test_preset_refuses_a_push_and_git_says_why(git_host, remote, serve):
    gateway = serve({"preset": "github-git", "upstream": git_host.upstream})
    sandbox = gateway.sandbox()
    clone_and_commit(sandbox, 100)
    before = remote("rev-parse", "main")

    git = sandbox.run("git", "-C", "app", "push", check=False)

    assert git.status != 0
    assert "Keystile egress gateway refused" in git.stderr
    assert remote("rev-parse", "main") == before
    assert not any("git-receive-pack" in line for line in git_host.lines())
    assert len(gateway.audit("request", verdict="deny")) == 1


def test_git_prints_the_message_of_a_deny_rule(git_host, serve):
    deny = {"request": "ANY /acme/app.git/**", "message": "This repository is off limits"}
    gateway = serve({"preset": "github-git", "upstream": git_host.upstream, "deny": [deny]})

    git = gateway.sandbox().run("git", "clone", GITHUB_URL, check=False)

    assert git.status != 0
    assert "This repository is off limits" in git.stderr
    assert [record["code"] for record in gateway.audit("request")] == ["denied"]
    assert git_host.seen == []


@pytest.fixture
def api_host(start_origin, key):
    repository = json_response({"full_name": "acme/app"})
    return start_origin(["api.github.com"], lambda _: repository, [f"Bearer {key}"])


def test_gh_reads(api_host, serve):
    gateway = serve({"preset": "github-api", "upstream": api_host.upstream})

    gh = gateway.sandbox().run("gh", "api", "repos/acme/app", "--jq", ".full_name")

    assert gh.stdout == "acme/app\n"
    assert api_host.lines() == ["GET /repos/acme/app"]
    [record] = gateway.exchanges(path="/repos/acme/app", secret="key")
    assert record["status"] == 200


def test_preset_refuses_a_write_and_gh_says_why(api_host, serve):
    gateway = serve({"preset": "github-api", "upstream": api_host.upstream})

    gh = gateway.sandbox().run("gh", "api", "-X", "DELETE", "repos/acme/app", check=False)

    assert gh.status != 0
    assert "Keystile egress gateway refused" in gh.stdout + gh.stderr
    assert len(gateway.audit("request", method="DELETE", verdict="deny")) == 1
    assert api_host.seen == []
