"""nginx and HAProxy as HTTP/2 origins for `*.corp.test`, and a resolver with a fault."""

import socket
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from harness.pki import Certificate, make_leaf
from harness.process import Arg, Process, free_port

FILE_SIZE = 600_000


@dataclass(frozen=True)
class Server:
    upstream: dict[str, str]
    home: Path

    def logged(self) -> Counter[str]:
        """nginx's requests, as their method, path and stated length."""
        return Counter((self.home / "access.log").read_text().splitlines())


@contextmanager
def nginx(ca: Certificate, folder: Path, settings: str = "") -> Iterator[Server]:
    """Uses nginx's defaults plus `settings`. `/file` has FILE_SIZE bytes; other paths say ok."""
    leaf, port = make_leaf(ca, ["*.corp.test"]), free_port()
    temporary = ["client_body", "fastcgi", "proxy", "scgi", "uwsgi"]
    with TemporaryDirectory(dir=folder) as name:
        home = Path(name)
        (home / "file").write_bytes(bytes(FILE_SIZE))
        (home / "nginx.conf").write_text(f"""
            daemon off;
            master_process off;
            pid nginx.pid;
            events {{}}
            http {{
                {" ".join(f"{kind}_temp_path temp;" for kind in temporary)}
                log_format short "$request_method $uri $content_length";
                access_log access.log short;
                {settings}
                server {{
                    listen 127.0.0.1:{port} ssl http2;
                    ssl_certificate {leaf.cert};
                    ssl_certificate_key {leaf.key};
                    location = /file {{ root {home}; }}
                    location / {{ return 200 ok; }}
                }}
            }}
        """)
        with _serving(["nginx", "-p", home, "-c", "nginx.conf", "-e", "stderr"], home, port):
            yield Server({"address": f"127.0.0.1:{port}", "ca_file": str(ca.cert)}, home)


@contextmanager
def haproxy(ca: Certificate, folder: Path, backend: str) -> Iterator[Server]:
    """Passes each request on, in HTTP/1.1 over TLS, to the address `backend`."""
    leaf, port = make_leaf(ca, ["*.corp.test"]), free_port()
    with TemporaryDirectory(dir=folder) as name:
        home = Path(name)
        (home / "leaf.pem").write_text(leaf.cert.read_text() + leaf.key.read_text())
        lines = [
            "global",
            "nbthread 1",
            "maxconn 1000",
            "listen origin",
            "mode http",
            *(f"timeout {kind} 10m" for kind in ["client", "server", "connect"]),
            f"bind 127.0.0.1:{port} ssl crt leaf.pem alpn h2",
            f"server backend {backend} ssl verify required ca-file {ca.cert}",
        ]
        (home / "haproxy.cfg").write_text("".join(f"{line}\n" for line in lines))
        with _serving(["haproxy", "-db", "-f", "haproxy.cfg"], home, port):
            yield Server({"address": f"127.0.0.1:{port}", "ca_file": str(ca.cert)}, home)


@contextmanager
def _serving(argv: list[Arg], home: Path, port: int) -> Iterator[None]:
    def is_listening() -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with Process(argv, home) as process:
        process.until(is_listening, "its port")
        yield


@contextmanager
def resolver_that_drops_aaaa() -> Iterator[str]:
    """Resolves every name to 127.0.0.1. Returns the resolver's address."""

    def serve() -> None:
        while (received := server.recvfrom(1500))[0]:
            query, peer = received
            end = query.index(0, 12) + 5
            if query[end - 4 : end - 2] == b"\0\1":
                record = b"\xc0\x0c\0\1\0\1\0\0\0\1\0\4\x7f\0\0\1"
                server.sendto(query[:2] + b"\x81\x80\0\1\0\1\0\0\0\0" + query[12:end] + record, peer)

    with socket.socket(type=socket.SOCK_DGRAM) as server:
        server.bind(("127.0.0.1", 0))
        thread = threading.Thread(target=serve, daemon=True)
        thread.start()
        try:
            yield f"127.0.0.1:{server.getsockname()[1]}"
        finally:
            server.sendto(b"", server.getsockname())
            thread.join()
