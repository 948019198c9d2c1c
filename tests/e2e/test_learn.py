"""A policy learned from real clients lets them run again, and no more."""

import os

import yaml

from harness.git import AUTHOR, git_backend
from harness.origin import Response
from harness.process import run
from harness.registries import INDEX, WHEEL, pages, wheel

URL = "https://git.corp.test/acme/app.git"


def work(gateway):
    sandbox = gateway.sandbox()
    sandbox.run("pip", "install", "--index-url", INDEX, "--target", "lib", "greeting")
    sandbox.run("git", "clone", URL)
    assert sandbox.run("python", "lib/greeting.py").stdout == "hello from a wheel\n"
    assert (sandbox.home / "app/README").read_text() == "hello\n"
    return sandbox


def test_pip_and_git_run_again_and_a_push_is_refused(
    remote,
    start_origin,
    start_gateway,
    tmp_path,
    key,
):
    link = f'<a href="/packages/{WHEEL}">{WHEEL}</a>'
    index = {
        "/simple/greeting/": Response(link.encode(), headers={"Content-Type": "text/html"}),
        f"/packages/{WHEEL}": Response(wheel()),
    }
    apps = {"pypi.corp.test": pages(index), "git.corp.test": git_backend(tmp_path / "repositories")}
    origins = {host: start_origin([host], app, [f"Bearer {key}"]) for host, app in apps.items()}

    def start(policy):
        """Adds what no log holds: where the origins are, and the key's source."""
        for service in policy["services"].values():
            service |= {"secret": "key", "upstream": origins[service["hosts"][0]].upstream}
        return start_gateway(policy | {"secrets": {"key": {"env": "KEY"}}}, {"KEY": key})

    lax = start({"services": {host: {"hosts": [host], "allow": ["ANY /**"]} for host in origins}})
    work(lax)
    draft = run(os.environ["KEYSTILE_BIN"], "learn", "audit.jsonl", home=lax.home)
    (lax.home / "learned.yaml").write_text(draft)
    run(os.environ["KEYSTILE_BIN"], "check", "--strict", "--policy", "learned.yaml", home=lax.home)
    learned = yaml.safe_load(draft)
    assert learned["services"]["pypi"] == {"hosts": ["pypi.corp.test"], "preset": "pypi"}
    assert learned["tests"]

    strict = start(learned)
    sandbox = work(strict)
    assert strict.audit("request", verdict="deny") == []

    before = remote("rev-parse", "main")
    sandbox.run("git", "-C", "app", *AUTHOR, "commit", "--allow-empty", "-m", "More")
    push = sandbox.run("git", "-C", "app", "push", check=False)
    assert push.status != 0
    assert "Keystile egress gateway refused" in push.stderr
    assert remote("rev-parse", "main") == before
    assert not any("git-receive-pack" in line for line in origins["git.corp.test"].lines())
