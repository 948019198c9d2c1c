"""A sandbox's client inside the test, for when hundreds must call at once."""

import base64
import json
import ssl
from contextlib import closing
from http.client import HTTPSConnection
from typing import Any

from harness.gateway import Gateway
from harness.process import DEADLINE


class Agent:
    def __init__(self, gateway: Gateway, token: str | None = None) -> None:
        self._proxy = gateway.proxy
        self._trust = ssl.create_default_context(cafile=gateway.state / "ca.pem")
        login = base64.b64encode(f"agent:{token}".encode()).decode()
        self._login = {"Proxy-Authorization": f"Basic {login}"} if token else {}

    def connect(self, host: str = "api.corp.test") -> HTTPSConnection:
        connection = HTTPSConnection(self._proxy, timeout=DEADLINE, context=self._trust)
        connection.set_tunnel(host, headers=self._login)
        connection.connect()
        return connection

    def get(self, path: str, host: str = "api.corp.test") -> str:
        """The outcome of one request, or the status of a refused CONNECT."""
        try:
            connection = self.connect(host)
        except OSError as error:
            return str(error).removeprefix("Tunnel connection failed: ").split()[0]
        with closing(connection):
            return outcome(connection, path)

    def call(self, method: str, url: str, body: object = None) -> tuple[int, Any]:
        """The status and the JSON of a response. `url` has no scheme."""
        host, slash, path = url.partition("/")
        with closing(self.connect(host)) as connection:
            data = None if body is None else json.dumps(body)
            connection.request(method, slash + path, data, {"Content-Type": "application/json"})
            response = connection.getresponse()
            return response.status, json.load(response)


def outcome(connection: HTTPSConnection, path: str) -> str:
    """The code of the refusal, or else the status."""
    connection.request("GET", path)
    response = connection.getresponse()
    response.read()
    return response.getheader("Keystile-Refusal", str(response.status))


def new_agent(gateway: Gateway, role: str, **fields: object) -> Agent:
    return Agent(gateway, gateway.api("POST", "/v1/sandboxes", {"role": role, **fields})["token"])


def manage(gateway: Gateway, *args: str) -> Any:
    """Runs a command that reports on a running gateway."""
    return json.loads(gateway.command(*args, "--json", "--admin", gateway.admin))
