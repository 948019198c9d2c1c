"""Servers that speak AWS's APIs, and a stand-in for those that hand out credentials."""

import json
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import ThreadingHTTPServer
from pathlib import Path
from typing import Any, Self

import boto3
import requests
from botocore.config import Config

from harness.origin import App, Handler, Request, Response
from harness.pki import Certificate, make_leaf
from harness.process import DEADLINE, Arg, Process, free_port

REGION = "eu-west-1"
STS = f"sts.{REGION}.amazonaws.com"
ROLE = "arn:aws:iam::123456789012:role/agent"
ALLOW_ALL = json.dumps(
    {"Version": "2012-10-17", "Statement": [{"Effect": "Allow", "Action": "*", "Resource": "*"}]}
)


@dataclass(frozen=True)
class Server:
    port: int
    ca_file: str
    key_id: str
    key: str

    @property
    def url(self) -> str:
        return f"https://localhost:{self.port}"

    def client(self, service: str) -> Any:
        """A client that bypasses the gateway, with the real keys."""
        session = boto3.Session(self.key_id, self.key, region_name=REGION)
        config = Config(proxies={}, s3={"addressing_style": "path"})
        return session.client(service, endpoint_url=self.url, verify=self.ca_file, config=config)

    def service(self, name: str, hosts: Sequence[str], **keys: object) -> dict[str, object]:
        return {
            "hosts": hosts,
            "secret": "aws",
            "inject": {"sigv4": {"service": name, "region": REGION}},
            "upstream": {"address": f"127.0.0.1:{self.port}", "ca_file": self.ca_file},
            **keys,
        }

    def calls(self) -> dict[str, str]:
        """The keys of a source that sends the gateway's own calls here."""
        return {"region": REGION, "endpoint": self.url, "ca_file": self.ca_file}


@contextmanager
def moto(home: Path, ca: Certificate) -> Iterator[Server]:
    """Yields moto with the keys of the user `gateway`, who may do anything."""
    leaf = make_leaf(ca, ["localhost", STS])
    server = Server(free_port(), str(ca.cert), "unchecked", "unchecked")
    argv: list[Arg] = ["moto_server", "-H", "127.0.0.1", "-p", str(server.port)]
    argv += ["--ssl-cert", leaf.cert, "--ssl-key", leaf.key]
    with Process(argv, home) as process:
        process.expect("Running on")
        iam = server.client("iam")
        iam.create_user(UserName="gateway")
        iam.put_user_policy(UserName="gateway", PolicyName="all", PolicyDocument=ALLOW_ALL)
        made = iam.create_access_key(UserName="gateway")["AccessKey"]
        yield Server(server.port, server.ca_file, made["AccessKeyId"], made["SecretAccessKey"])


def check_signatures(server: Server, after: bytes) -> None:
    """moto checks signatures once it has served this many more requests."""
    url = f"{server.url}/moto-api/reset-auth"
    requests.post(url, after, verify=server.ca_file, timeout=DEADLINE).raise_for_status()


class StandIn(ThreadingHTTPServer):
    """A plain HTTP server on loopback, which answers by path from `routes`."""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.routes: dict[str, App] = {}
        self.seen: list[Request] = []

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()

    def app(self, request: Request) -> Response:
        self.seen.append(request)
        route = self.routes.get(request.target.partition("?")[0])
        return route(request) if route else Response(status=404)
