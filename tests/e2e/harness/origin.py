"""A local HTTPS origin that wants a key and remembers every request."""

import json
import socket
import ssl
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self

from harness.pki import Certificate, make_leaf


@dataclass(frozen=True)
class Request:
    method: str
    target: str
    headers: Message
    body: bytes

    @property
    def line(self) -> str:
        return f"{self.method} {self.target}"


@dataclass(frozen=True)
class Response:
    """A body of pieces is sent chunked, each piece as soon as it is yielded."""

    body: bytes | Iterable[bytes] = b""
    status: int = 200
    headers: Mapping[str, str] = field(default_factory=dict)


type App = Callable[[Request], Response]


def json_response(value: object, status: int = 200) -> Response:
    return Response(json.dumps(value).encode(), status, {"Content-Type": "application/json"})


class Origin:
    """Serves `app` to requests whose `header` is there once, with a value in `accepted`."""

    def __init__(
        self,
        ca: Certificate,
        hosts: Sequence[str],
        app: App,
        accepted: Iterable[str],
        header: str = "Authorization",
        address: tuple[str, int] = ("127.0.0.1", 0),
    ) -> None:
        self.accepted = set(accepted)
        self.seen: list[Request] = []
        self.rejected: list[Request] = []
        self._app, self._header = app, header

        leaf = make_leaf(ca, hosts)
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(leaf.cert, leaf.key)
        self._server = _Server(address, tls, self._answer)
        # The value of a service's `upstream` key that leads here.
        self.upstream = {
            "address": f"127.0.0.1:{self._server.server_address[1]}",
            "ca_file": str(ca.cert),
        }

    def __enter__(self) -> Self:
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.shutdown()
        self._server.server_close()

    def lines(self) -> list[str]:
        return [request.line for request in self.seen]

    def _answer(self, request: Request) -> Response:
        offered = request.headers.get_all(self._header, [])
        accepted = len(offered) == 1 and offered[0] in self.accepted
        self.seen.append(request)
        if not accepted:
            self.rejected.append(request)
            return json_response({"error": "wrong key"}, 401)
        return self._app(request)


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self, address: tuple[str, int], tls: ssl.SSLContext, app: App) -> None:
        self.address_family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        super().__init__(address, Handler)
        self.socket = tls.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        self.app = app


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _Server

    def _serve(self) -> None:
        # `self.path` has been normalised; the request line holds what was sent.
        target = self.requestline.split()[1]
        response = self.server.app(Request(self.command, target, self.headers, self._read_body()))
        self.send_response(response.status)
        for name, value in response.headers.items():
            self.send_header(name, value)
        if isinstance(response.body, bytes):
            self.send_header("Content-Length", str(len(response.body)))
            pieces: Iterable[bytes] = [response.body]
        else:
            self.send_header("Transfer-Encoding", "chunked")
            pieces = _chunked(response.body)
        self.end_headers()
        if self.command != "HEAD":
            for piece in pieces:
                self.wfile.write(piece)

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = _serve

    def _read_body(self) -> bytes:
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = bytearray()
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size)
            self.rfile.readline()
        self.rfile.readline()
        return bytes(body)

    def log_message(self, format: str, *args: Any) -> None:
        """`Origin.seen` is the log."""


def _chunked(pieces: Iterable[bytes]) -> Iterable[bytes]:
    for piece in pieces:
        yield b"%x\r\n%s\r\n" % (len(piece), piece)
    yield b"0\r\n\r\n"
