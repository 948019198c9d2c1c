"""A real Vault in development mode."""

import json
import tempfile
import urllib.request
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from harness.keys import new_key
from harness.process import DEADLINE, Process, free_port


class Vault:
    """Has KV version 2 at `secret/`. A restart keeps the address and loses all data."""

    def __init__(
        self, folder: Path, listener: dict[str, object] | None = None, env: Mapping[str, str] = {}
    ) -> None:
        """`listener` has the settings of a second listener."""
        self._home = Path(tempfile.mkdtemp(prefix="vault-", dir=folder))
        self._listen = f"127.0.0.1:{free_port()}"
        free_port()  # Vault takes the port after its own, for its cluster.
        self._root_token, self._env = new_key(), env
        settings = {"listener": [{"tcp": listener}]} if listener else {}
        (self._home / "vault.json").write_text(json.dumps(settings))
        self.url = f"http://{self._listen}"

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.process.stop()

    def start(self) -> None:
        self.process = Process(
            ["vault", "server", "-dev", "-dev-no-store-token", "-config=vault.json"]
            + [f"-dev-root-token-id={self._root_token}", f"-dev-listen-address={self._listen}"],
            self._home,
            self._env,
        )
        try:
            self.process.expect("Development mode should NOT be used")
        except BaseException:
            self.process.stop()
            raise

    def write(self, path: str, body: object) -> Any:
        """Calls the API as root."""
        headers = {"X-Vault-Token": self._root_token}
        request = urllib.request.Request(
            f"{self.url}/v1/{path}", json.dumps(body).encode(), headers
        )
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(request, timeout=DEADLINE) as response:
            return json.loads(response.read() or "null")

    def add_agent(self, listener: dict[str, object], policy: str) -> Process:
        """A Vault Agent that logs in by itself, and adds its token to calls that have none."""
        home = Path(tempfile.mkdtemp(prefix="agent-", dir=self._home.parent))
        self.write("sys/auth/approle", {"type": "approle"})
        self.write("auth/approle/role/agent", {"role_id": "agent", "token_policies": policy})
        self.write("auth/approle/role/agent/custom-secret-id", {"secret_id": (secret := new_key())})
        (home / "role").write_text("agent")
        (home / "secret").write_text(secret)
        login = {"role_id_file_path": "role", "secret_id_file_path": "secret"}
        settings = {
            "vault": {"address": self.url},
            "api_proxy": {"use_auto_auth_token": True},
            "listener": [{"type": "tcp", **listener}],
            "auto_auth": {"method": [{"type": "approle", "config": login}]},
        }
        (home / "agent.json").write_text(json.dumps(settings))
        return Process(["vault", "agent", "-config=agent.json"], home)

    def admit(self, token: str, *paths: str) -> dict[str, str]:
        """Makes a token that may read `paths` alone, and returns the variables for using it."""
        rules = {"path": {path: {"capabilities": ["read"]} for path in paths}}
        self.write("sys/policies/acl/gateway", {"policy": json.dumps(rules)})
        self.write("auth/token/create", {"id": token, "policies": ["gateway"]})
        return {"VAULT_ADDR": self.url, "VAULT_TOKEN": token}
