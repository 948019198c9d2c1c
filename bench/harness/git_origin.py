"""An origin that serves a folder of repositories with `git http-backend`. It runs as a process."""

import os
import subprocess
import sys
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler

from . import MIB
from .live_origin import listen

PIECE = MIB // 4


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        env = os.environ | {
            "GIT_HTTP_EXPORT_ALL": "1",
            "GIT_PROTOCOL": self.headers.get("Git-Protocol", ""),
            "HTTP_CONTENT_ENCODING": self.headers.get("Content-Encoding", ""),
            "CONTENT_TYPE": self.headers.get("Content-Type", ""),
            "REMOTE_USER": "bench",
            "REQUEST_METHOD": self.command,
            "PATH_INFO": path,
            "QUERY_STRING": query,
        }
        pipe = subprocess.PIPE
        with subprocess.Popen(["git", "http-backend"], env=env, stdin=pipe, stdout=pipe) as git:
            assert git.stdin and git.stdout
            git.stdin.writelines(self.body())
            git.stdin.close()
            lines = iter(git.stdout.readline, b"\r\n")
            fields = dict(line.decode().strip().split(": ", 1) for line in lines)
            self.send_response_only(int(fields.pop("Status", "200")[:3]))
            for name, value in (fields | {"Transfer-Encoding": "chunked"}).items():
                self.send_header(name, value)
            self.end_headers()
            while piece := git.stdout.read(PIECE):
                self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece))
            self.wfile.write(b"0\r\n\r\n")

    do_POST = do_GET

    def body(self) -> Iterator[bytes]:
        if "Transfer-Encoding" not in self.headers:
            yield self.rfile.read(int(self.headers.get("Content-Length", 0)))
            return
        while size := int(self.rfile.readline(), 16):
            yield self.rfile.read(size)
            self.rfile.readline()
        self.rfile.readline()


if __name__ == "__main__":
    listen(Handler, *sys.argv[1:])
