"""Authorization servers. Used as an origin's `accepted`, each contains the active tokens."""

import base64
import json
import os
import threading
import time
import urllib.parse
import urllib.request
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from harness.keys import new_key
from harness.origin import Origin, Request, Response, json_response
from harness.process import DEADLINE, Process, free_port, run
from harness.valkey import Valkey

FORM = "application/x-www-form-urlencoded"


class Provider:
    """oidc-provider, which ends a grant if one of its refresh tokens is used twice."""

    def __init__(
        self, stack: ExitStack, folder: Path, ttl: int, env: Mapping[str, str] = {}
    ) -> None:
        port = free_port()
        # Basic authentication must form-encode all of these.
        self.secret = f"{new_key()} +/%:&"
        self.url = f"http://127.0.0.1:{port}/token"
        (home := folder / "provider").mkdir()
        script = Path(__file__).parent.parent / "servers" / "oidc.cjs"
        argv = ["node", str(script), os.environ["E2E_NODE_MODULES"], str(port), str(ttl)]
        env = {"CLIENT_SECRET": self.secret, **env}
        self.process = stack.enter_context(Process(argv, home, env))
        self.refresh_tokens = json.loads(self.process.expect(r"refresh tokens: (.+);")[1])
        self.refresh_token = self.refresh_tokens["alice"]
        self.settings = {"token_url": self.url, "client_id": "agent:basic"}

    def introspect(self, header: str) -> Any:
        form = {"client_id": "agent:post", "client_secret": self.secret}
        body = urllib.parse.urlencode(form | {"token": header.removeprefix("Bearer ")})
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"{self.url}/introspection", body.encode(), DEADLINE) as response:
            return json.load(response)

    def __contains__(self, header: str) -> bool:
        return bool(self.introspect(header)["active"])

    @property
    def refreshes(self) -> int:
        return self.process.stdout.count("rotated")

    @property
    def refusals(self) -> int:
        return self.process.stdout.count("refused")


class GitHubProvider:
    """As at GitHub, a refresh ends both the refresh token and the access token before it."""

    def __init__(self, start_origin: Callable[..., Origin], ttl: int) -> None:
        self.secret = new_key()
        self.refresh_token = self.latest = new_key()
        self.access_token: str | None = None
        self.refreshes = self.refusals = 0
        self.is_down = False
        self._ttl, self._lock = ttl, threading.Lock()
        self.server = start_origin(["127.0.0.1"], self._token, [FORM], header="Content-Type")
        self.settings = {
            "token_url": f"https://{self.server.upstream['address']}/login/oauth/access_token",
            "ca_file": self.server.upstream["ca_file"],
            "client_id": "Iv1.agent",
            "client_auth": "post",
        }

    def __contains__(self, header: str) -> bool:
        return header == f"Bearer {self.access_token}"

    def _token(self, request: Request) -> Response:
        form = dict(urllib.parse.parse_qsl(request.body.decode()))
        with self._lock:
            if self.is_down:
                return Response(status=503)
            if (form["refresh_token"], form["client_secret"]) != (self.latest, self.secret):
                self.refusals += 1
                return json_response({"error": "bad_refresh_token"})
            self.refreshes += 1
            self.latest, self.access_token = new_key(), new_key()
            tokens = {"access_token": self.access_token, "refresh_token": self.latest}
            return json_response(tokens | {"expires_in": self._ttl, "token_type": "bearer"})


def verified(jwt: str, public_key: Path, algorithm: str = "RS256") -> tuple[Any, Any]:
    """The header and claims of a JWT that is valid now, and for ten minutes at most."""
    parts = [base64.urlsafe_b64decode(part + "==") for part in jwt.split(".")]
    home = public_key.parent
    (home / "signed").write_text(jwt.rpartition(".")[0])
    (home / "signature").write_bytes(parts[2])
    check = ["-sha256", "-verify", str(public_key), "-signature", "signature"]
    if algorithm == "PS256":
        check += ["-sigopt", "rsa_padding_mode:pss", "-sigopt", "rsa_pss_saltlen:digest"]
    run("openssl", "dgst", *check, "signed", home=home)
    header, claims = json.loads(parts[0]), json.loads(parts[1])
    assert header["alg"] == algorithm
    assert claims.pop("iat") <= time.time() < claims.pop("exp") <= time.time() + 600
    return header, claims


def token_endpoint(
    start_origin: Callable[..., Origin], key: str, check: Callable[[dict[str, str]], object]
) -> str:
    """The URL of a server that hands out `key` for a form that passes `check`."""

    def app(request: Request) -> Response:
        assert request.line == "POST /token"
        assert "Authorization" not in request.headers
        check(dict(urllib.parse.parse_qsl(request.body.decode(), strict_parsing=True)))
        return json_response({"access_token": key, "expires_in": 3599, "token_type": "Bearer"})

    server = start_origin(["127.0.0.1"], app, [FORM], header="Content-Type")
    return f"https://{server.upstream['address']}/token"


def records(valkey: Valkey, kind: str) -> str:
    """The keys and values of the gateways' records of one kind, such as `refresh_token`."""
    return valkey.cli("HGETALL", f"keystile:records:{kind}")
