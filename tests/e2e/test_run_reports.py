"""What `run` tells its user: missing keys, the right preset, the summary, and when it says them."""

import os
import pty
import subprocess
from pathlib import Path

import pytest
import yaml

from harness.git import AUTHOR, GITHUB_URL
from harness.origin import json_response
from harness.process import DEADLINE, Process, free_port, read_until

STATUS = "curl -s -o /dev/null -w '%{http_code} '"
UPGRADE = "--http1.1 -H 'Connection: Upgrade' -H 'Upgrade: websocket' -H 'Sec-WebSocket-Key: a2V5'"
MODEL = "https://generativelanguage.googleapis.com/v1beta/models"


def write_policy(user, **policy):
    """Writes a policy, and returns the flag that names it."""
    for service in policy["services"].values():
        if upstream := service.get("upstream"):
            ca = user.write("ca.pem", Path(upstream["ca_file"]).read_text())
            service["upstream"] = upstream | {"ca_file": str(ca)}
    policy.setdefault("secrets", {"key": {"env": "REAL_KEY"}})
    return f"--policy={user.write('policy.yaml', yaml.safe_dump(policy))}"


def keystile(user, *args):
    return Process(user.argv(user.binary, *args), user.home, user.env).finish(check=False)


def fake_agent(user, name):
    return user.write(f"app/{name}", "#!/bin/sh\necho started\n", 0o755)


@pytest.mark.parametrize("value", [None, "", " \n"])
def test_the_agents_own_missing_key_stops_the_run(user, value):
    user.env |= {"GITHUB_TOKEN": "token"} | ({} if value is None else {"ANTHROPIC_API_KEY": value})
    claude = fake_agent(user, "claude")
    for preset in ["claude-code", "anthropic"]:
        done = keystile(user, "run", f"--preset={preset},github-api", "--", claude)
        assert (done.status, done.stdout) == (2, ""), str(done)
        assert "`export ANTHROPIC_API_KEY=...`" in done.stderr
        assert "claude-code-login" in done.stderr
        assert "WARN" not in done.stderr


def test_the_only_key_stops_the_run_unless_its_vault_is_merely_down(user, api):
    services = {"api": api.service | {"secret": "key"}}
    absent = user.home / "absent-key"
    policy = write_policy(user, services=services, secrets={"key": {"file": str(absent)}})
    done = user.run("echo started", policy, status=2)
    assert done.stdout == ""
    assert f"put the key in {absent}" in done.stderr

    user.env |= {"VAULT_ADDR": f"http://127.0.0.1:{free_port()}", "VAULT_TOKEN": "vault-token"}
    secrets = {"key": {"vault": {"path": "secret/api", "field": "key"}}}
    policy = write_policy(user, services=services, secrets=secrets)
    assert user.run(f"{STATUS} https://api.corp.test/v1/x", policy).stdout == "503 "


def test_another_missing_key_is_named_once_and_not_retried(user):
    user.env["ANTHROPIC_API_KEY"] = user.env["REAL_KEY"]
    call = "curl -si https://api.github.com/user"
    done = user.run(f"{call}; {call}", "--preset=claude-code,github-api")
    assert done.stderr.count("$GITHUB_TOKEN") == 1
    assert done.stdout.count(" 403") == done.stdout.count("x-should-retry: false") == 2
    assert "secret_missing" in done.stdout and "Do not retry" in done.stdout


def test_opencode_takes_whichever_key_is_set(user):
    script = 'echo "$ANTHROPIC_API_KEY,$OPENAI_API_KEY,$GEMINI_API_KEY"'
    stopped = user.run(script, "--preset=opencode", status=2)
    for name in ["ANTHROPIC_API_KEY", "OPENAI_API_KEY", "GEMINI_API_KEY"]:
        assert f"export {name}=" in stopped.stderr

    user.env["OPENAI_API_KEY"] = user.env["REAL_KEY"]
    done = user.run(script, "--preset=opencode")
    assert done.stdout == ",sk-proj-keystile-placeholder,\n"
    assert "missing" not in done.stderr


def test_init_gives_opencode_the_vendors_whose_key_is_set(user):
    user.env["GOOGLE_GENERATIVE_AI_API_KEY"] = user.env["REAL_KEY"]
    path = user.home / "new.yaml"
    assert keystile(user, "init", "--preset=opencode", f"--policy={path}").status == 0
    assert list(yaml.safe_load(path.read_text())["services"]) == ["opencode", "gemini"]
    done = user.run("echo $GOOGLE_GENERATIVE_AI_API_KEY", f"--policy={path}")
    assert done.stdout == "AIza-keystile-placeholder\n"


def test_codex_takes_its_key_from_either_variable(user):
    user.env["CODEX_API_KEY"] = user.env["REAL_KEY"]
    done = user.run("echo $CODEX_API_KEY", "--preset=codex")
    assert done.stdout == "sk-proj-keystile-placeholder\n"


def test_one_line_names_the_right_preset(user):
    user.env["ANTHROPIC_API_KEY"] = user.env["REAL_KEY"]
    claude = fake_agent(user, "claude")
    for preset, lines in [("anthropic", 1), ("claude-code", 0), ("claude-code-login", 0)]:
        done = keystile(user, "run", f"--preset={preset}", "--", claude)
        assert done.stdout == "started\n", str(done)
        assert done.stderr.count("`--preset claude-code`") == lines


def test_quiet_refusals_are_recorded_and_do_not_count(user, start_origin, key):
    host = "generativelanguage.googleapis.com"
    origin = start_origin([host], lambda _: json_response({}), [key], "x-goog-api-key")
    policy = write_policy(
        user,
        services={"agent": {"preset": "gemini-cli", "secret": "key", "upstream": origin.upstream}},
        roles={"coder": {"services": ["agent"], "limits": [{"refusals": 2}]}},
    )
    quiet = f"{STATUS} -d x https://play.googleapis.com/log; {STATUS} {UPGRADE} {MODEL};"
    log = user.home / "audit.jsonl"
    done = user.run(quiet * 3 + f"{STATUS} {MODEL}", policy, f"--audit-log={log}")
    assert done.stdout == "403 426 " * 3 + "200 "
    assert done.stderr.splitlines() == [
        f"keystile: 1 allowed, 0 refused; audit log {log}",
        f"  to {host}",
    ]
    assert [log.read_text().count(f'"code":"{code}"') for code in ["no_rule", "http_only"]] == [
        3,
        3,
    ]

    loud = f"{STATUS} -d x https://play.googleapis.com/other;"
    assert user.run(loud * 2 + f"{STATUS} {MODEL}", policy).stdout == "403 403 403 "

    flood = "curl -s 'https://play.googleapis.com/log?[1-1000]' >/dev/null;"
    assert user.run(flood + f"{STATUS} {MODEL}", policy).stdout == "403 "


def test_a_refused_push_suggests_a_rule_for_its_ref_alone(user, git_host, remote):
    rules = [{"request": "ANY /acme/app.git/**", "git": {"push": ["refs/heads/agent/**"]}}]

    def policy(*more):
        service = {"preset": "github-git", "secret": "key", "upstream": git_host.upstream}
        return write_policy(user, services={"git": service | {"also_allow": [*rules, *more]}})

    def push(*targets):
        commit = f"git {' '.join(AUTHOR)} commit -q --allow-empty -m work"
        pushes = [f"git push -q origin {target}; echo $?" for target in targets]
        return "; ".join([f"git clone -q {GITHUB_URL} /tmp/clone; cd /tmp/clone", commit, *pushes])

    refused = user.run(push("HEAD:agent/x HEAD:main"), policy())
    assert refused.stdout == "1\n"
    suggested = yaml.safe_load(refused.stderr.split("with a preset):\n")[1])
    request = "POST /acme/app.git/git-receive-pack"
    assert suggested == [{"request": request, "git": {"push": ["refs/heads/main"]}}]

    assert user.run(push("HEAD:main", "HEAD:other"), policy(*suggested)).stdout == "0\n1\n"
    assert remote("branch", "--format=%(refname:short) %(subject)") == "main work\n"
    assert keystile(user, "check", "--strict", policy(*suggested)).status == 0
    assert "`git.also_allow[1]` swallows" in keystile(user, "check", policy(request)).stdout


def test_nothing_is_written_over_the_commands_screen(user, api, stack):
    service = api.service | {"secret": "key", "ask": "POST /v1/pay"}
    policy = write_policy(user, services={"api": service}, approvals={"hold": "0s"})
    script = f"echo begin; {STATUS} -d x https://api.corp.test/v1/pay; read line; echo end"
    terminal, inside = pty.openpty()
    stack.callback(os.close, terminal)
    argv = user.argv("setsid", "--ctty", user.binary, "run", policy, "--", "sh", "-c", script)
    run = subprocess.Popen(argv, env=user.env, stdin=inside, stdout=inside, stderr=inside)
    stack.callback(run.wait, DEADLINE)
    stack.callback(run.terminate)
    os.close(inside)

    screen = read_until(terminal, "\a")
    if "403" not in screen.split("begin")[1]:
        screen += read_until(terminal, "403")
    os.write(terminal, b"\n")
    screen += read_until(terminal, "0 allowed, 1 refused")

    before, rest = screen.split("begin\r\n")
    during, after = rest.split("end\r\n", 1)
    assert "keystile approvals watch" in before
    assert during.replace("\a", "").split() == ["403"]
    assert "waits for approval" in after
