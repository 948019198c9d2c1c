"""Runs the commands of docs/upgrade.md, each under its heading."""

import os
import re
import shutil
from pathlib import Path

from harness.agent import Agent, manage
from harness.gateway import Gateway
from harness.podman import ROOT
from harness.process import run

PAGE = (ROOT / "docs/upgrade.md").read_text()


def test_the_page_backs_up_upgrades_and_restores(api, key, tmp_path):
    state = tmp_path / "kept-state"
    policy = {
        "secrets": {"key": {"env": "REAL_KEY"}},
        "services": {"api": api.service | {"secret": "key"}},
        "roles": {"agent": {"services": "api", "limits": {"requests": 2}}},
    }

    def gateway():
        return Gateway(tmp_path, policy, {"REAL_KEY": key}, state=state)

    def follow(heading):
        script = re.search(rf"## {heading}\n.*?```sh\n(.*?)```", PAGE, re.DOTALL)[1]
        path = f"{Path(os.environ['KEYSTILE_BIN']).parent}:{os.environ['PATH']}"
        env = {
            "KEYSTILE_STATE_DIR": str(state),
            "KEYSTILE_POLICY": str(first.home / "keystile.yaml"),
        }
        return run("sh", "-ec", script, home=tmp_path, env=env | {"PATH": path})

    def outcomes(running):
        return [Agent(running, token).get("/v1/items") for token in tokens]

    with gateway() as first:
        create = ["sandbox", "create", "--role=agent", "--name"]
        tokens = [manage(first, *create, name)["token"] for name in ("kept", "revoked")]
        assert outcomes(first) == ["200", "200"]
    ca = (state / "ca.pem").read_text()
    follow("Back up")

    assert "2 requests: 0 would change" in follow("Upgrade")
    with gateway() as upgraded:
        upgraded.command("sandbox", "revoke", "revoked", "--admin", upgraded.admin)
        assert outcomes(upgraded) == ["200", "407"]

    (state / "store.db").write_text("damaged")
    follow("Restore the store")
    with gateway() as restored:
        assert outcomes(restored) == ["budget_spent", "407"]

    shutil.rmtree(state)
    follow("Restore everything")
    with gateway() as rebuilt:
        assert outcomes(rebuilt) == ["200", "200"]
    assert (state / "ca.pem").read_text() == ca
