"""`keystile secret`: stored values, what they are bound to, and fetching a secret anew."""

import json
import os
import pty
import shutil
import sqlite3
import subprocess
import termios
import urllib.error
from contextlib import closing

import pytest

from harness.keys import new_key
from harness.pki import make_ca
from harness.process import read_until, wait_for
from harness.project import Project
from harness.valkey import Valkey

URL = "https://api.corp.test/v1/items"
SET = "keystile secret set llm"


def policy(service, source=None, **more):
    secrets = {"llm": source or {"stored": True}, **more.pop("secrets", {})}
    return {"secrets": secrets, "services": {"api": {"secret": "llm"} | service}, **more}


def get(gateway):
    return gateway.sandbox().run("curl", "-si", URL).stdout


def sends(gateway, api, key):
    api.origin.accepted = {f"Bearer {key}"}
    return wait_for(lambda: '"ok": true' in get(gateway), "a request with that key")


def test_a_running_gateway_follows_set_and_remove(stack, tmp_path, api, key):
    project = Project(tmp_path, policy(api.service))
    assert SET in project.run("check", "--strict") and not project.state.exists()
    assert SET in project.run("check", "--live", status=1)
    gateway = project.serve(stack)
    refusal = get(gateway)
    assert SET in refusal and "secret_missing" in refusal and not api.origin.seen

    assert "api.corp.test in the header" in project.run("secret", "set", "llm", stdin=f"\ufeff{key}\r")
    sends(gateway, api, key)
    project.run("secret", "set", "llm", stdin=(rotated := new_key()))
    sends(gateway, api, rotated)

    assert SET not in project.run("check") + project.run("check", "--live")
    [listed] = json.loads(project.run("secret", "list", "--json"))
    assert (listed["name"], listed["policy"]) == ("llm", str(project.home / "keystile.yaml"))
    assert rotated.encode() not in project.state_bytes()
    project.run("secret", "remove", "llm")
    wait_for(lambda: SET in get(gateway), "the removal")
    assert [record["action"] for record in gateway.audit("secret")] == ["set", "set", "remove"]
    project.run("secret", "remove", "llm", status=1)


def test_the_prompt_hides_the_value(stack, tmp_path, api, key):
    project = Project(tmp_path, policy(api.service))
    terminal, inner = pty.openpty()
    argv = ["setsid", "--ctty", "--wait", os.environ["KEYSTILE_BIN"], "secret", "set", "llm"]
    streams = {"stdin": inner, "stdout": inner, "stderr": inner}
    with subprocess.Popen(argv, cwd=project.home, env=project.env, **streams) as command:
        shown = read_until(terminal, "(hidden): ")
        wait_for(lambda: not termios.tcgetattr(inner)[3] & termios.ECHO, "the echo to be off")
        os.write(terminal, f"{key}\r".encode())
        shown += read_until(terminal, "Stored")
    os.close(terminal)
    os.close(inner)

    assert command.returncode == 0 and key not in shown
    sends(project.serve(stack), api, key)


def test_bad_input_keeps_the_old_value(stack, tmp_path, api, key):
    secrets = {"unused": {"stored": True}, "plain": {"env": "PLAIN"}}
    project = Project(tmp_path, policy(api.service, secrets=secrets))
    project.run("secret", "set", "llm", stdin=key)

    for stdin, why in [(" ", "empty"), ("a-key\nmore", "one line"), ("abc", "masked")]:
        assert why in project.run("secret", "set", "llm", stdin=stdin, status=2)
    assert "64 KiB" in project.run("secret", "set", "llm", stdin="x" * 65536, status=2)
    for args, why in [
        (["llm", new_key()], "never an argument"),
        ([f"llm={new_key()}"], "never an argument"),
        ([new_key()], "name one of: llm, unused"),
        (["unused"], "nowhere"),
        (["plain"], "plain: { stored: true }"),
    ]:
        assert why in project.run("secret", "set", *args, status=2)

    sends(project.serve(stack), api, key)


def test_another_policy_cannot_send_it_elsewhere(tmp_path, api, key, start_origin):
    Project(tmp_path, policy(api.service)).run("secret", "set", "llm", stdin=key)
    other = start_origin(["127.0.0.1", "api.corp.test"], None, [])
    url, ca_file = f"https://{other.upstream['address']}", other.upstream["ca_file"]
    own_ca = api.service["upstream"] | {"ca_file": str(make_ca(tmp_path, "/CN=Other").cert)}
    oauth2 = {"token_url": url, "client_id": "a", "client_secret": "llm", "ca_file": ca_file}
    vault = {"address": url, "auth": {"approle": {"role_id": "a", "secret_id": "llm"}}}
    same = Project(tmp_path, policy(api.service))
    assert "`llm` (stored): ok" in same.run("check", "--live")

    for elsewhere in [
        policy(api.service | {"hosts": ["other.corp.test"]}),
        policy(api.service | {"hosts": ["api.corp.test", "other.corp.test"]}),
        policy(api.service | {"hosts": ["*.corp.test"]}),
        policy(api.service | {"hosts": ["api.corp.test:8443"]}),
        policy(api.service | {"hosts": ["http://api.corp.test"], "insecure_http": True}),
        policy(api.service | {"upstream": other.upstream}),
        policy(api.service | {"upstream": own_ca}),
        policy(api.service | {"inject": {"json": "/comment"}}),
        policy(api.service | {"secret": "token"}, secrets={"token": {"oauth2": oauth2}}),
        policy(api.service, secrets={"kv": {"vault": {"path": "a/b", "field": "c"}}}, vault=vault),
        policy(api.service, approvals={"webhook": {"url": "llm"}}),
        policy(api.service, canaries=["llm"]),
    ]:
        report = Project(tmp_path, elsewhere).run("check", "--live", status=1)
        assert "was stored for other hosts" in report and SET in report, elsewhere
    assert not any(key.encode() in request.body for request in other.seen)
    assert not any("Authorization" in request.headers for request in other.seen)


def test_what_is_made_from_it_is_bound_too(tmp_path, api, key, start_origin):
    server = start_origin(["127.0.0.1"], None, [])
    oauth2 = {"token_url": f"https://{server.upstream['address']}", "client_id": "a"}
    secrets = {"token": {"oauth2": oauth2 | {"client_secret": "llm"}}}
    service = api.service | {"secret": "token"}
    project = Project(tmp_path, policy(service, secrets=secrets))
    project.run("secret", "set", "llm", stdin=key)
    assert SET not in project.run("check")

    project.write(policy(service | {"hosts": ["other.corp.test"]}, secrets=secrets))

    assert "was stored for other hosts" in project.run("check")


def test_an_edited_record_does_not_decrypt(tmp_path, api, key):
    project = Project(tmp_path, policy(api.service))
    project.run("secret", "set", "llm", stdin=key)
    with closing(sqlite3.connect(project.state / "store.db")) as db, db:
        db.execute("UPDATE records SET value = replace(value, 'api.corp', 'other.corp')")
    project.write(policy(api.service | {"hosts": ["other.corp.test"]}))

    assert "another `lease-key`" in project.run("check", "--live", status=1)


def test_two_projects_keep_different_values_under_one_name(stack, tmp_path, api, key):
    work, hobby, third = (Project(tmp_path, policy(api.service)) for _ in range(3))
    work.run("secret", "set", "llm", stdin=key)
    hobby.run("secret", "set", "llm", stdin=(own := new_key()))
    gateways = work.serve(stack), hobby.serve(stack)

    sends(gateways[0], api, key)
    sends(gateways[1], api, own)
    assert "several other projects" in third.run("check")

    hobby.run("secret", "remove", "llm")
    wait_for(lambda: SET in get(gateways[1]), "the removal")
    sends(gateways[0], api, key)
    [listed] = json.loads(third.run("secret", "list", "--json"))
    third.run("secret", "remove", "llm", "--id", listed["id"])
    assert SET in work.run("check")


def test_replicas_share_a_value_and_a_refresh(stack, tmp_path, api, key):
    valkey = stack.enter_context(Valkey(tmp_path))
    (source := tmp_path / "source").write_text(key)
    command = {"command": ["cat", str(source)], "ttl": "1h"}
    rules = policy(api.service, secrets={"cmd": command})
    rules["services"]["cmd"] = api.service | {"secret": "cmd", "allow": ["GET /cmd"]}
    del rules["services"]["cmd"]["placeholder"], rules["services"]["cmd"]["deny"]

    def machine(name, lease_key):
        (folder := tmp_path / name / "state").mkdir(parents=True, mode=0o700)
        (folder / "lease-key").write_text(lease_key * 32)
        return Project(folder.parent, rules, {"KEYSTILE_STORE": valkey.url})

    replicas = [machine(name, "a").serve(stack) for name in ("one", "two")]
    laptop = machine("laptop", "a")
    laptop.run("secret", "set", "llm", stdin=key)
    for replica in replicas:
        sends(replica, api, key)
    refused = machine("stranger", "b").run("secret", "set", "llm", stdin=new_key(), status=2)
    assert "another `lease-key`" in refused
    assert not any(key.encode() in file.read_bytes() for file in valkey.data.iterdir())

    source.write_text(rotated := new_key())
    replicas[0].command("secret", "refresh", "cmd")
    wait_for(lambda: replicas[1].audit("secret", action="refresh"), "the other replica")
    api.origin.accepted = {f"Bearer {rotated}"}
    for replica in replicas:
        replica.sandbox().run("curl", "--fail", "https://api.corp.test/cmd")
        [record] = replica.audit("secret", action="refresh")
        assert (record["secret"], record["operator"]) == ("cmd", "admin")

    source.unlink()
    assert replicas[0].api("POST", "/v1/secrets/cmd/refresh")["error"]
    sandbox = replicas[0].sandbox()
    assert "secret_unavailable" in sandbox.run("curl", "-si", "https://api.corp.test/cmd").stdout
    with pytest.raises(urllib.error.HTTPError, match="404"):
        replicas[0].api("POST", "/v1/secrets/absent/refresh")


def test_refresh_finds_the_project_that_has_the_secret(stack, tmp_path):
    projects = [Project(tmp_path, {"secrets": {name: {"command": ["date"]}}}) for name in "ab"]
    gateways = [project.serve(stack) for project in projects]
    for name, gateway in zip("ab", gateways, strict=True):
        projects[0].run("secret", "refresh", name)
        assert len(gateway.audit("secret", action="refresh", secret=name)) == 1
    assert "no secret of that name" in projects[0].run("secret", "refresh", "c", status=1)


def test_a_restored_store_does_not_bring_a_removed_value_back(tmp_path, api, key):
    project = Project(tmp_path, policy(api.service))
    project.run("secret", "set", "llm", stdin=key)
    shutil.copy(project.state / "store.db", tmp_path / "backup.db")
    project.run("secret", "remove", "llm")

    shutil.copy(tmp_path / "backup.db", project.state / "store.db")

    assert "accepted" in project.run("store", "accept")
    assert SET in project.run("check")


def test_run_says_what_to_set_and_hides_the_store(user, api, key):
    user.policy({"api": api.service}, {"stored": True})
    assert "keystile secret set key" in user.run("echo started", status=2).stderr

    user.shell(f'echo "$REAL_KEY" | {user.binary} secret set key')

    assert '"ok": true' in user.run(f"curl -sS --fail {URL}").stdout
    state = user.home / ".local/state/keystile"
    assert (state / "lease-key").exists()
    reads = [f"cat {state}/{name}" for name in ("lease-key", "store.db", "store-copy.db")]
    assert user.succeeding(reads, "--read", user.home / ".local") == []


def test_init_leads_to_secret_set(tmp_path, key):
    project = Project(tmp_path, {})

    steps = project.run("init", "--force", "--stored", "--preset=anthropic")

    assert "keystile secret set anthropic" in steps and "ANTHROPIC_API_KEY=" not in steps
    project.run("secret", "set", "anthropic", stdin=key)
    assert "`anthropic` (stored): ok" in project.run("check", "--live")
