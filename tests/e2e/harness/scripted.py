"""An origin in HTTP/1.1 or HTTP/2 that holds thousands of requests, and misbehaves on demand."""

import asyncio
import socket
import ssl
import struct
import threading
import zlib
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Container, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Self

from harness import frames
from harness.pki import Certificate, make_leaf

PIECE = b"sixteen bytes.\r\n" * 4096
EVENT = b"data: 1\n\n"

type Script = Callable[["Call"], Awaitable[None]]


class ScriptedOrigin:
    """Serves `*.corp.test`. A path's first segment picks one of `scripts`, and its second is `arg`.

    | Path | ClientResponse |
    |---|---|
    | `/ok`, `/json` | The size of the request's body |
    | `/bytes/N` | N bytes, as fast as they are taken |
    | `/events/N` | N events, 50 ms apart |
    | `/hold/GATE` | Reads and says nothing until `release(GATE)`, then is as `/ok` |
    | `/stream/GATE` | One event, and a second after `release(GATE)` |
    """

    def __init__(self, ca: Certificate, version: str, accepted: Container[str]) -> None:
        self.scripts: dict[str, Script] = {"ok": _ok, "json": _ok, "bytes": _bytes}
        self.scripts |= {"events": _events, "hold": _hold, "stream": _stream}
        self.seen: Counter[str] = Counter()
        # For each path, the connection that last requested it.
        self.connections: dict[str, object] = {}
        self.sent = 0
        self.gates: defaultdict[str, asyncio.Event] = defaultdict(asyncio.Event)
        self._version, self._accepted = version, accepted
        leaf = make_leaf(ca, ["*.corp.test"])
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._tls.load_cert_chain(leaf.cert, leaf.key)
        self._tls.set_alpn_protocols([version])
        self._listener = socket.create_server(("127.0.0.1", 0))
        # Otherwise the kernel would buffer megabytes of each unread response.
        self._listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, len(PIECE))
        self._listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.upstream = {"address": address, "ca_file": str(ca.cert)}
        self._loop, self._over = asyncio.new_event_loop(), asyncio.Event()
        self._tasks: set[object] = set()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._loop.call_soon_threadsafe(self._over.set)
        self._thread.join()

    def release(self, gate: str) -> None:
        self._loop.call_soon_threadsafe(lambda: self.gates[gate].set())

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """During the block the origin does nothing, not even a handshake."""
        thaw = threading.Event()
        self._loop.call_soon_threadsafe(thaw.wait)
        try:
            yield
        finally:
            thaw.set()

    def _run(self) -> None:
        async def listen() -> None:
            server = await asyncio.start_server(
                self._serve, sock=self._listener, ssl=self._tls, backlog=4096
            )
            await self._over.wait()
            server.close()

        asyncio.run(listen(), loop_factory=lambda: self._loop)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writer.transport.set_write_buffer_limits(len(PIECE))
        serve = self._serve_http2 if self._version == "h2" else self._serve_http1
        # The event loop keeps only a weak reference, so a stalled task could be collected.
        self._tasks.add(task := asyncio.current_task())
        with suppress(OSError, EOFError, asyncio.CancelledError):
            await serve(reader, writer)
        self._tasks.remove(task)
        writer.transport.abort()

    async def _serve_http1(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        while True:
            first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
            fields = {name.lower(): value for name, value in (s.split(": ", 1) for s in lines)}
            await self._answer(
                Http1Call(self, writer, fields | {":path": first.split()[1]}, reader)
            )

    async def _serve_http2(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        codec = frames.Codec()
        calls: dict[int, tuple[Http2Call, asyncio.Task[None]]] = {}
        await reader.readexactly(len(frames.PREFACE))
        writer.write(frames.settings(frames.DEFAULT_WINDOW))
        try:
            while data := await reader.read(1 << 20):
                for frame in codec.receive(data):
                    if ":path" in frame.fields:
                        call = Http2Call(self, writer, frame.fields, codec, frame.stream)
                        task = asyncio.create_task(self._answer(call))
                        task.add_done_callback(partial(calls.pop, frame.stream))
                        calls[frame.stream] = call, task
                    if frame.stream == 0:
                        for call, _ in calls.values():
                            call.take(frame)
                    elif frame.stream in calls and frame.kind == frames.RST_STREAM:
                        calls[frame.stream][1].cancel()
                    elif frame.stream in calls:
                        calls[frame.stream][0].take(frame)
                writer.write(codec.acknowledgements())
        finally:
            for _, task in calls.values():
                task.cancel()

    async def _answer(self, call: "Call") -> None:
        self.connections[call.path] = call.writer
        self.seen[call.path] += 1
        with suppress(OSError):
            if call.fields.get("authorization", "") in self._accepted:
                await self.scripts[call.path.split("/")[1]](call)
            else:
                await call.send_headers({"content-length": "0"}, 401)
                await call.end()


class Call(ABC):
    """One request, and the means to answer it."""

    def __init__(
        self, origin: ScriptedOrigin, writer: asyncio.StreamWriter, fields: Mapping[str, str]
    ) -> None:
        self.origin, self.writer, self.fields = origin, writer, fields
        self.path = fields[":path"]
        self.arg = "".join(self.path.split("/")[2:3])

    async def raw(self, data: bytes) -> None:
        if self.writer.is_closing():
            raise ConnectionError("closed")
        self.writer.write(data)
        self.origin.sent += len(data)
        await self.writer.drain()
        await asyncio.sleep(0)

    async def fill(self, size: int) -> None:
        for at in range(0, size, len(PIECE)):
            await self.send(PIECE[: size - at])

    def drop(self, reset: bool) -> None:
        """Closes the socket without a TLS close_notify."""
        linger = struct.pack("ii", reset, 0)
        self.writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
        self.writer.transport.abort()

    @abstractmethod
    async def read(self) -> int:
        """Reads the body, and returns its size."""

    @abstractmethod
    async def send_headers(self, fields: Mapping[str, str] = {}, status: int = 200) -> None: ...

    @abstractmethod
    async def send(self, data: bytes) -> None: ...

    @abstractmethod
    async def end(self) -> None: ...


class Http1Call(Call):
    def __init__(
        self,
        origin: ScriptedOrigin,
        writer: asyncio.StreamWriter,
        fields: Mapping[str, str],
        reader: asyncio.StreamReader,
    ) -> None:
        super().__init__(origin, writer, fields)
        self._reader, self._chunked = reader, False

    async def read(self) -> int:
        return len(await self._reader.readexactly(int(self.fields.get("content-length", 0))))

    async def send_headers(self, fields: Mapping[str, str] = {}, status: int = 200) -> None:
        self._chunked = status >= 200 and not {"content-length", "connection"} & set(fields)
        fields = {**fields, "transfer-encoding": "chunked"} if self._chunked else fields
        lines = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
        await self.raw(f"HTTP/1.1 {status} \r\n{lines}\r\n".encode())

    async def send(self, data: bytes) -> None:
        await self.raw(b"%x\r\n%s\r\n" % (len(data), data) if self._chunked else data)

    async def end(self) -> None:
        if self._chunked:
            await self.raw(b"0\r\n\r\n")


class Http2Call(Call):
    def __init__(
        self,
        origin: ScriptedOrigin,
        writer: asyncio.StreamWriter,
        fields: Mapping[str, str],
        codec: frames.Codec,
        stream: int,
    ) -> None:
        super().__init__(origin, writer, fields)
        self.codec, self.stream = codec, stream
        self._received, self._uploaded, self._changed = 0, False, asyncio.Event()
        self.checksum = 0

    def take(self, frame: frames.Frame) -> None:
        if frame.kind == frames.DATA:
            self._received += len(frame.payload)
            self.checksum = zlib.crc32(frame.payload, self.checksum)
        self._uploaded |= frame.ends_stream
        self._changed.set()

    async def read(self) -> int:
        granted = 0
        while not self._uploaded:
            self._changed.clear()
            size, granted = self._received - granted, self._received
            await self.raw(frames.credit(self.stream, size))
            await self._changed.wait()
        return self._received

    async def send_headers(self, fields: Mapping[str, str] = {}, status: int = 200) -> None:
        await self.raw(self.codec.headers(self.stream, {":status": str(status), **fields}))

    async def send(self, data: bytes) -> None:
        while data:
            self._changed.clear()
            framed, data = self.codec.data(self.stream, data)
            await (self.raw(framed) if framed else self._changed.wait())

    async def end(self) -> None:
        self.codec.forget(self.stream)
        await self.raw(frames.frame(frames.DATA, frames.END_STREAM, self.stream))


async def _ok(call: Call) -> None:
    size = str(await call.read()).encode()
    await call.send_headers({"content-length": str(len(size))})
    await call.send(size)
    await call.end()


async def _bytes(call: Call) -> None:
    await call.send_headers({"content-length": call.arg})
    await call.fill(int(call.arg))
    await call.end()


async def _events(call: Call) -> None:
    await call.send_headers({"content-type": "text/event-stream"})
    for _ in range(int(call.arg)):
        await call.send(EVENT)
        await asyncio.sleep(0.05)
    await call.end()


async def _hold(call: Call) -> None:
    await call.origin.gates[call.arg].wait()
    await _ok(call)


async def _stream(call: Call) -> None:
    await call.send_headers({"content-type": "text/event-stream"})
    await call.send(EVENT)
    await call.origin.gates[call.arg].wait()
    await call.send(EVENT)
    await call.end()
