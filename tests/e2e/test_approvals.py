"""`approvals watch` at a terminal, for a `run` in another."""

import os
import pty
import subprocess

import yaml

from harness.process import Process, read_until


def test_watch_decides_the_requests_of_a_run(api, key, tmp_path, stack):
    home = tmp_path / "home"
    home.mkdir()
    service = api.service | {"secret": "key", "ask": "POST /v1/pay"}
    policy = {"secrets": {"key": {"env": "REAL_KEY"}}, "services": {"api": service}}
    (home / "keystile.yaml").write_text(yaml.safe_dump(policy))
    keystile = os.environ["KEYSTILE_BIN"]
    terminal, inside = pty.openpty()
    stack.callback(os.close, terminal)
    watch = subprocess.Popen(
        [keystile, "approvals", "watch"],
        env={"HOME": str(home)},
        stdin=inside,
        stdout=inside,
        stderr=inside,
    )
    stack.callback(watch.wait)
    stack.callback(watch.terminate)
    os.close(inside)
    read_until(terminal, "Waiting for a gateway")

    pay = "curl -s https://api.corp.test/v1/pay -d"
    script = f"{pay} 'amount=5&note=%1b[2J'; {pay} amount=5000"
    argv = [keystile, "run", "--policy=keystile.yaml", "--no-isolation", "--", "sh", "-c", script]
    agent = stack.enter_context(Process(argv, home, {"REAL_KEY": key}))

    shown = read_until(terminal, "[q]uit: ")
    assert "amount = 5\r" in shown
    assert "\x1b" not in shown
    os.write(terminal, b"a\n")
    assert "amount = 5000" in read_until(terminal, "[q]uit: ")
    os.write(terminal, b"r too much\n")
    agent.finish()

    assert '"ok": true' in agent.stdout
    assert "rejected: too much" in agent.stdout
    assert [request.body for request in api.origin.seen] == [b"amount=5&note=%1b[2J"]
