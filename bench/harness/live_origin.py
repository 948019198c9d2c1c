"""The origin for what nginx cannot do from files. It is a process of its own.

POST /upload/CRC                200 if the body has that CRC-32
GET /events/STREAMS/EVENTS      once STREAMS requests wait, sends each EVENTS timed events
POST /v1/messages               reads the body, and answers with a usage report
GET /ready                      200
"""

import socket
import ssl
import sys
import threading
import time
import zlib
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from io import BufferedIOBase

from . import LOOPBACK, MIB, SECRET

# The interval between two events. The streams take turns, in the order in which they came.
EVENT_SECONDS = 0.0005
MESSAGE = b'{"type":"message","content":[],"usage":{"input_tokens":250000,"output_tokens":9}}'


class Audience:
    """Streams that wait until all the others have connected."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.streams: list[socket.socket] = []
        self.over = threading.Event()

    def join(self, stream: socket.socket, size: int, events: int) -> None:
        """The last stream to join sends to all, so that one thread sets the pace."""
        with self.lock:
            streams, over = self.streams, self.over
            streams.append(stream)
            if is_last := len(streams) == size:
                self.streams, self.over = [], threading.Event()
        if is_last:
            broadcast(streams, events)
            over.set()
        over.wait()


def broadcast(streams: list[socket.socket], events: int) -> None:
    # Time for the last connections' work to die down.
    due = time.monotonic() + 0.2
    for number in range(events):
        for stream in streams:
            due += EVENT_SECONDS
            time.sleep(max(0, due - time.monotonic()))
            event = b'data: {"n":%d,"sent":%d,"text":"a word"}\n\n' % (number, time.monotonic_ns())
            stream.sendall(b"%x\r\n%s\r\n" % (len(event), event))
    # Time for the last events to arrive before thousands of threads wake.
    time.sleep(0.2)


def checksum(body: BufferedIOBase, length: int) -> int:
    crc = 0
    while length and (piece := body.read(min(length, MIB))):
        crc, length = zlib.crc32(piece, crc), length - len(piece)
    return crc


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    audience = Audience()

    def handle(self) -> None:
        # Peers and probes disconnect abruptly.
        with suppress(OSError):
            super().handle()

    def do_GET(self) -> None:
        if self.headers["Authorization"] != f"Bearer {SECRET}":
            return self.answer(401)
        match self.path.split("/")[1:]:
            case ["ready"]:
                self.answer(200)
            case ["upload", crc]:
                found = checksum(self.rfile, int(self.headers["Content-Length"]))
                self.answer(200 if found == int(crc) else 422)
            case ["v1", "messages"]:
                self.rfile.read(int(self.headers["Content-Length"]))
                self.answer(200, MESSAGE)
            case ["events", streams, events]:
                self.send_response_only(200)
                self.send_header("Content-Type", "text/event-stream")
                self.send_header("Transfer-Encoding", "chunked")
                self.end_headers()
                self.audience.join(self.connection, int(streams), int(events))
                self.wfile.write(b"0\r\n\r\n")
            case _:
                self.answer(404)

    do_POST = do_GET

    def answer(self, status: int, json: bytes = b"") -> None:
        self.send_response_only(status)
        self.send_header("Content-Length", str(len(json)))
        if json:
            self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json)


class Origin(ThreadingHTTPServer):
    request_queue_size = 2048

    def server_bind(self) -> None:
        # The base class's method would do a reverse DNS lookup.
        self.socket.bind(self.server_address)


def listen(handler: type[BaseHTTPRequestHandler], port: str, leaf: str) -> None:
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(leaf)
    tls.num_tickets = 0
    origin = Origin((LOOPBACK, int(port)), handler)
    origin.socket = tls.wrap_socket(origin.socket, server_side=True, do_handshake_on_connect=False)
    origin.serve_forever()


if __name__ == "__main__":
    listen(Handler, *sys.argv[1:])
