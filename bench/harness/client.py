"""A small HTTP/1.1 client, for loads that oha cannot generate and for checking responses."""

import gzip
import http.client
import socket
import ssl
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Self

from . import HOST, LOOPBACK, SECRET, Failure

PATIENCE_SECONDS = 60


@dataclass(frozen=True)
class Route:
    """How a client reaches an origin."""

    port: int
    origin_port: int
    # The only authority that the client trusts.
    ca: Path
    # Whether it starts with a CONNECT.
    tunnels: bool
    host: str = HOST
    password: str | None = None
    # For a direct connection. Through a proxy, the client never has the secret.
    has_secret: bool = False

    @property
    def authority(self) -> str:
        return f"{self.host}:{self.origin_port}"


@dataclass(frozen=True)
class Response:
    status: int
    # The body's size on the wire, and the body after decompression.
    size: int
    body: bytes


class Connection:
    """Made by a full, verified TLS 1.3 handshake: no session is kept to resume."""

    def __init__(self, route: Route) -> None:
        self.route = route
        plain = socket.create_connection((LOOPBACK, route.port), PATIENCE_SECONDS)
        plain.setsockopt(socket.SOL_TCP, socket.TCP_NODELAY, True)
        if route.tunnels:
            open_tunnel(plain, route)
        self.socket = tls_for(route.ca).wrap_socket(plain, server_hostname=route.host)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.socket.close()

    def expect(self, path: str, body: bytes) -> Response:
        """Fetches `path`, and fails unless the response is a 200 with just this body."""
        self.send(path)
        response = self.receive()
        if (response.status, response.body) != (200, body):
            raise Failure(
                f"{path} gave a wrong response: {response.status} {response.body[:200]!r}"
            )
        return response

    def send(self, path: str) -> None:
        fields = f"Host: {self.route.authority}\r\nUser-Agent: bench\r\nAccept-Encoding: gzip\r\n"
        if self.route.has_secret:
            fields += f"Authorization: Bearer {SECRET}\r\n"
        self.socket.sendall(f"GET {path} HTTP/1.1\r\n{fields}\r\n".encode())

    def receive(self) -> Response:
        try:
            with http.client.HTTPResponse(self.socket) as parser:
                parser.begin()
                raw = parser.read()
        except http.client.HTTPException as error:
            raise Failure(f"a response could not be read: {error!r}") from error
        is_packed = parser.getheader("Content-Encoding") == "gzip"
        return Response(parser.status, len(raw), gzip.decompress(raw) if is_packed else raw)

    def receive_quickly(self, body: bytes) -> None:
        """Reads a known response unparsed. Parsing would make the client the bottleneck."""
        response = b""
        while not response.endswith(body):
            piece = self.socket.recv(65536)
            response += piece
            if not piece or not response.startswith(b"HTTP/1.1 200"):
                raise Failure(f"a wrong response: {response[:400]!r}")


def open_tunnel(plain: socket.socket, route: Route) -> None:
    login = f"Proxy-Authorization: Bearer {route.password}\r\n" if route.password else ""
    head = f"CONNECT {route.authority} HTTP/1.1\r\nHost: {route.authority}\r\n{login}\r\n"
    plain.sendall(head.encode())
    answer = b""
    while b"\r\n\r\n" not in answer and (piece := plain.recv(4096)):
        answer += piece
    if not answer.startswith(b"HTTP/1.1 200"):
        raise Failure(f"CONNECT was refused: {answer[:400]!r}")


@cache
def tls_for(ca: Path) -> ssl.SSLContext:
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tls.load_verify_locations(ca)
    tls.minimum_version = ssl.TLSVersion.TLSv1_3
    return tls
