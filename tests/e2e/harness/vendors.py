"""One origin for the hosts of three model vendors, and a parent proxy that leads to it."""

import contextlib
import socket
import socketserver
import threading
from collections.abc import Iterator

from harness.model import Model
from harness.origin import App, Origin, Request, Response, json_response
from harness.pki import Certificate

HOSTS = [
    "api.anthropic.com",
    "platform.claude.com",
    "api.openai.com",
    "auth.openai.com",
    "chatgpt.com",
    "generativelanguage.googleapis.com",
    "github.com",
    "release-assets.githubusercontent.com",
    "docs.corp.test",
]


class Vendors(Origin):
    """Answers from `pages`, by host and path, or else as `model`. Tests look at the keys."""

    def __init__(self, ca: Certificate) -> None:
        super().__init__(ca, HOSTS, self._answer, [])
        self.model = Model()
        self.pages: dict[str, Response | App] = {
            "api.anthropic.com/api/hello": json_response({}),
            "platform.claude.com/v1/oauth/hello": json_response({}),
        }

    def to(self, page: str) -> list[Request]:
        return [request for request in self.seen if _page(request) == page]

    def model_calls(self) -> list[Request]:
        ends = ("/messages", "/responses", ":generateContent", ":streamGenerateContent")
        return [request for request in self.seen if _page(request).endswith(ends)]

    def received(self) -> str:
        """Everything sent to the model, which includes the output of every tool."""
        return "\n".join(request.body.decode() for request in self.model_calls())

    @contextlib.contextmanager
    def as_parent_proxy(self) -> Iterator[str]:
        """The URL of a proxy whose every tunnel ends here, for presets used without a policy."""
        address = ("127.0.0.1", self._server.server_address[1])

        class Tunnel(socketserver.StreamRequestHandler):
            def handle(self) -> None:
                while self.rfile.readline().strip():
                    pass
                with socket.create_connection(address) as origin:
                    self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
                    threading.Thread(target=_copy, args=[origin, self.request], daemon=True).start()
                    _copy(self.request, origin)

        with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tunnel) as proxy:
            proxy.daemon_threads = True
            threading.Thread(target=proxy.serve_forever, args=[0.05], daemon=True).start()
            try:
                yield f"http://127.0.0.1:{proxy.server_address[1]}"
            finally:
                proxy.shutdown()

    def _answer(self, request: Request) -> Response:
        self.seen.append(request)
        page = self.pages.get(_page(request), self.model)
        return page if isinstance(page, Response) else page(request)


def _page(request: Request) -> str:
    return request.headers["Host"] + request.target.partition("?")[0]


def _copy(source: socket.socket, sink: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while data := source.recv(65536):
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)
