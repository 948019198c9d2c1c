"""A real Vault in development mode."""

import json
import tempfile
import urllib.request
from pathlib import Path
from typing import Any, Self

from harness.keys import new_key
from harness.process import DEADLINE, Process, free_port


class Vault:
    """Has KV version 2 at `secret/`. A restart keeps the address and loses all data."""

    def __init__(self, folder: Path) -> None:
        self._home = Path(tempfile.mkdtemp(prefix="vault-", dir=folder))
        self._listen = f"127.0.0.1:{free_port()}"
        self._root_token = new_key()
        self.url = f"http://{self._listen}"

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.process.stop()

    def start(self) -> None:
        self.process = Process(
            ["vault", "server", "-dev", "-dev-no-store-token"]
            + [f"-dev-root-token-id={self._root_token}", f"-dev-listen-address={self._listen}"],
            self._home,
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

    def admit(self, token: str, *paths: str) -> dict[str, str]:
        """Makes a token that may read `paths` alone, and returns the variables for using it."""
        rules = {"path": {path: {"capabilities": ["read"]} for path in paths}}
        self.write("sys/policies/acl/gateway", {"policy": json.dumps(rules)})
        self.write("auth/token/create", {"id": token, "policies": ["gateway"]})
        return {"VAULT_ADDR": self.url, "VAULT_TOKEN": token}
