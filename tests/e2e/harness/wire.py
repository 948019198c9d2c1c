"""A sandbox's client that takes each step only when told to, in HTTP/1.1 or HTTP/2."""

import itertools
import socket
import ssl
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from http import HTTPStatus
from http.client import HTTPException, HTTPResponse

from harness import frames
from harness.gateway import Gateway
from harness.keys import basic
from harness.process import DEADLINE

HOST = "api.corp.test"
VERSIONS = ["http/1.1", "h2"]
# The peer has closed or reset the connection. A timeout is not among these: it fails the test.
CLOSED = (ConnectionError, ssl.SSLError, HTTPException)


class Refused(Exception):
    """The gateway refused the CONNECT."""


@dataclass
class ClientResponse:
    stream: int = 0
    status: int | None = None
    refusal: str | None = None
    size: int = 0
    # The first 256 KiB.
    body: bytes = b""
    complete: bool = False
    broken: bool = False
    reset: int | None = None

    @property
    def outcome(self) -> str:
        """The code of the refusal, or else the status, or `broken` or `open`."""
        if self.complete:
            return self.refusal or str(self.status)
        return "broken" if self.broken else "open"

    def add(self, data: bytes) -> None:
        self.size += len(data)
        if len(self.body) < 256 * 1024:
            self.body += data[: 256 * 1024 - len(self.body)]


class Caller:
    def __init__(self, gateway: Gateway, token: str | None, source: str = "127.0.0.1") -> None:
        """Without a token, the client is identified by the address `source`."""
        self.gateway, self.source = gateway, source
        self.login = basic("agent", token) if token else None
        self.trust = {version: ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT) for version in VERSIONS}
        for version, context in self.trust.items():
            context.load_verify_locations(gateway.state / "ca.pem")
            context.set_alpn_protocols([version])

    def fetch(self, version: str, path: str, body: bytes = b"", host: str = HOST) -> ClientResponse:
        with closing(self.connect(version, host)) as connection:
            return connection.fetch(path, body)

    def connect(self, version: str, host: str = HOST, narrow: bool = False) -> "Connection":
        return self.secure(self.tunnel(self.dial(narrow), host), version, host)

    def dial(self, narrow: bool = False) -> socket.socket:
        """With `narrow`, the socket's kernel buffers are small."""
        tcp = socket.socket()
        tcp.settimeout(DEADLINE)
        tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if narrow:
            tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1400)
            tcp.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 16384)
            tcp.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 16384)
        if self.source != "127.0.0.1":
            tcp.bind((self.source, 0))
        address, port = self.gateway.proxy.split(":")
        tcp.connect((address, int(port)))
        return tcp

    def connect_head(self, host: str = HOST) -> bytes:
        login = f"Proxy-Authorization: {self.login}\r\n" if self.login else ""
        return f"CONNECT {host}:443 HTTP/1.1\r\n{login}\r\n".encode()

    def tunnel(self, tcp: socket.socket, host: str = HOST, sent: int = 0) -> socket.socket:
        """`sent` is how much of the CONNECT request was already sent."""
        tcp.sendall(self.connect_head(host)[sent:])
        with HTTPResponse(tcp) as answer:
            answer.begin()
            if answer.status != 200:
                raise Refused(answer.getheader("Keystile-Refusal"))
        return tcp

    def secure(self, tcp: socket.socket, version: str, host: str = HOST) -> "Connection":
        tls = self.trust[version].wrap_socket(tcp, server_hostname=host)
        return Http2(tls, host) if version == "h2" else Http1(tls, host)


class Connection(ABC):
    def __init__(self, tls: socket.socket, host: str = HOST) -> None:
        self.socket, self.host = tls, host
        # False once the gateway has said that it will take no further request, or has closed.
        self.reusable = True

    def fetch(self, path: str, body: bytes = b"") -> ClientResponse:
        response = self.start(path, len(body))
        if body:
            self.upload(response, body)
        return self.finish(response)

    def read_headers(self, response: ClientResponse) -> ClientResponse:
        self.read_until(lambda: response.status or response.broken)
        return response

    def finish(self, response: ClientResponse) -> ClientResponse:
        self.read_until(lambda: response.complete or response.broken)
        return response

    def read_until(self, condition: Callable[[], object]) -> None:
        while not condition():
            try:
                self._read()
            except CLOSED:
                self.reusable = False
                self._mark_broken()
                return

    def send(self, data: bytes) -> None:
        """Sends data. A closed connection is detected at the next read."""
        with suppress(*CLOSED):
            self.socket.sendall(data)

    def close(self) -> None:
        self.socket.close()

    @abstractmethod
    def start(self, path: str, length: int = 0) -> ClientResponse:
        """Sends the headers of a GET, or of a POST of `length` bytes of JSON."""

    @abstractmethod
    def upload(self, response: ClientResponse, data: bytes, end: bool = True) -> None: ...

    @abstractmethod
    def _read(self) -> None: ...

    @abstractmethod
    def _mark_broken(self) -> None: ...


def _content(length: int | None) -> dict[str, str]:
    return {"content-type": "application/json", "content-length": str(length)} if length else {}


class Http1(Connection):
    _parser: HTTPResponse | None = None

    def request(self, path: str, length: int = 0, fields: Mapping[str, str] = {}) -> bytes:
        fields = {"host": self.host, **_content(length), **fields}
        lines = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
        return f"{'POST' if length else 'GET'} {path} HTTP/1.1\r\n{lines}\r\n".encode()

    def start(self, path: str, length: int = 0) -> ClientResponse:
        self.send(self.request(path, length))
        return self.expect()

    def expect(self) -> ClientResponse:
        """Starts waiting for the response to the request that was sent."""
        self._response, self._parser = ClientResponse(), HTTPResponse(self.socket)
        return self._response

    def upload(self, response: ClientResponse, data: bytes, end: bool = True) -> None:
        self.send(data)

    def close(self) -> None:
        if self._parser:
            self._parser.close()
        super().close()

    def _read(self) -> None:
        response, parser = self._response, self._parser
        assert parser and not response.complete, "no response is expected"
        if response.status is None:
            parser.begin()
            while parser.status == HTTPStatus.EARLY_HINTS:
                # http.client reads on only after a 100, or while it has no headers.
                parser.headers = None  # type: ignore[assignment]
                parser.begin()
            response.status, response.refusal = parser.status, parser.getheader("Keystile-Refusal")
            self.reusable = not parser.will_close
        elif data := parser.read1(1 << 20):
            response.add(data)
        else:
            response.broken = bool(parser.length)
            response.complete = not response.broken

    def _mark_broken(self) -> None:
        self._response.broken = True


class Http2(Connection):
    """Grants a stream more window only as its data is read."""

    def __init__(self, tls: socket.socket, host: str = HOST) -> None:
        super().__init__(tls, host)
        self.codec = frames.Codec()
        self.goaway: int | None = None
        self.granting = True
        self._numbers = itertools.count(1, 2)
        self._open: dict[int, ClientResponse] = {}
        self.send(frames.PREFACE + frames.settings(frames.DEFAULT_WINDOW))

    def request(
        self, path: str, length: int | None = 0, fields: Mapping[str, str] = {}
    ) -> tuple[ClientResponse, bytes]:
        """With a length of None, a body follows whose length is not stated."""
        response = ClientResponse(next(self._numbers))
        self._open[response.stream] = response
        head = {":method": "GET" if length == 0 else "POST", ":scheme": "https"}
        head |= {":authority": self.host, ":path": path, **_content(length), **fields}
        return response, self.codec.headers(response.stream, head, end=length == 0)

    def start(self, path: str, length: int | None = 0) -> ClientResponse:
        response, head = self.request(path, length)
        self.send(head)
        return response

    def upload(self, response: ClientResponse, data: bytes, end: bool = True) -> None:
        def is_sent() -> bool:
            nonlocal data
            framed, data = self.codec.data(response.stream, data)
            self.send(framed)
            return not data or response.outcome != "open"

        self.read_until(is_sent)
        if end and not data:
            self.send(frames.frame(frames.DATA, frames.END_STREAM, response.stream))

    def cancel(self, response: ClientResponse) -> bytes:
        self._open.pop(response.stream, None)
        return frames.reset(response.stream, frames.CANCEL)

    def _read(self) -> None:
        if not (data := self.socket.recv(1 << 20)):
            raise ConnectionError("closed")
        for frame in self.codec.receive(data):
            if frame.kind == frames.GOAWAY:
                self.reusable, self.goaway = False, int.from_bytes(frame.payload[4:8])
            elif response := self._open.get(frame.stream):
                self._take(response, frame)
        self.send(self.codec.acknowledgements())

    def _take(self, response: ClientResponse, frame: frames.Frame) -> None:
        if frame.fields.get(":status", "").startswith("1"):
            return
        if ":status" in frame.fields:
            response.status = int(frame.fields[":status"])
            response.refusal = frame.fields.get("keystile-refusal")
        elif frame.kind == frames.DATA:
            response.add(frame.payload)
            if self.granting and not frame.ends_stream:
                self.send(frames.credit(response.stream, len(frame.payload)))
        elif frame.kind == frames.RST_STREAM:
            response.broken, response.reset = True, int.from_bytes(frame.payload)
        response.complete = frame.ends_stream
        if response.outcome != "open":
            del self._open[response.stream]
            self.codec.forget(response.stream)

    def _mark_broken(self) -> None:
        for response in self._open.values():
            response.broken = True
