"""500 large pushes by the system's git, with its default settings. Run it by name; CI does not."""

import pytest

from harness.git import PUSH_RULES, clone_and_commit

SIZE = 5 << 20


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("scheme", ["http", "socks5h"])
def test_250_large_pushes_finish(scheme, git_host, remote, serve):
    service = {"preset": "github-git", "upstream": git_host.upstream, "also_allow": PUSH_RULES}
    gateway = serve(service)
    sandbox = gateway.sandbox()
    clone_and_commit(sandbox, SIZE)
    sandbox.run("git", "-C", "app", "gc")
    head = sandbox.run("git", "-C", "app", "rev-parse", "HEAD").stdout
    git = ["env", f"https_proxy={scheme}://{gateway.proxy}", "/usr/bin/git", "-C", "app"]

    for _ in range(250):
        sandbox.run(*git, "push", "origin", "HEAD:large")

        assert len(git_host.seen[-1].body) > SIZE
        assert remote("rev-parse", "large") == head
        remote("update-ref", "-d", "refs/heads/large")
        git_host.seen.clear()
