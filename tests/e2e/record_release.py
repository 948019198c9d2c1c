"""Stores what a release writes in `released/VERSION`, for test_released.py. Run it for each one:

KEYSTILE_BIN=that-release scripts/e2e tests/e2e/record_release.py
"""

import json
import os
import shutil

import pytest

from harness.agent import Agent, manage
from harness.process import run
from harness.released import FOLDER, deployment
from harness.valkey import Valkey

# The gateway writes these anew from the system's roots.
DERIVED = shutil.ignore_patterns("ca-bundle.*", "running")


@pytest.mark.parametrize("store", ["embedded", "valkey"])
def test_record(store, origin_ca, stack, tmp_path):
    version = run(os.environ["KEYSTILE_BIN"], "--version", home=tmp_path).split()[1]
    kept, state = FOLDER / version / store, tmp_path / "state"
    valkey = stack.enter_context(Valkey(tmp_path))
    flags = ["--store", valkey.url] if store == "valkey" else []

    with deployment(tmp_path, origin_ca, state, flags) as started:
        gateway = started.gateway
        create = ["sandbox", "create", "--role=agent", "--param=team=blue", "--name"]
        names = ("kept", "revoked", "marked", "suspended")
        tokens = {name: manage(gateway, *create, name)["token"] for name in names}
        agents = {name: Agent(gateway, token) for name, token in tokens.items()}

        assert agents["kept"].get("/once") == "200"
        assert agents["marked"].get("/", "private.corp.test") == "200"
        assert [agents["suspended"].get("/no") for _ in range(7)][-1] == "sandbox_suspended"
        gateway.command("sandbox", "revoke", "revoked", "--admin", gateway.admin)
        gateway.command("block", "add", "blocked.corp.test", "--admin", gateway.admin)

    shutil.copytree(state, kept / "state", ignore=DERIVED)
    (kept / "tokens.json").write_text(json.dumps(tokens, indent=2) + "\n")
    if store == "valkey":
        valkey.cli("--rdb", str(kept / "dump.rdb"))
