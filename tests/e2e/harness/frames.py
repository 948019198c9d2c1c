"""HTTP/2 framing for both ends. It enforces no rule, so that a test can break any."""

import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import hpack

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
DATA, HEADERS, RST_STREAM, SETTINGS, PING, GOAWAY, WINDOW_UPDATE, CONTINUATION = (
    0, 1, 3, 4, 6, 7, 8, 9,
)  # fmt: skip
END_STREAM, ACK, END_HEADERS = 1, 1, 4
NO_ERROR, INTERNAL_ERROR, REFUSED_STREAM, CANCEL, ENHANCE_YOUR_CALM = 0, 2, 7, 8, 11
INITIAL_WINDOW_SIZE = 4
DEFAULT_WINDOW, MAX_PAYLOAD = 65535, 16384


@dataclass(frozen=True)
class Frame:
    kind: int
    flags: int
    stream: int
    payload: bytes
    fields: Mapping[str, str]

    @property
    def ends_stream(self) -> bool:
        return self.kind in (DATA, HEADERS) and bool(self.flags & END_STREAM)


def frame(kind: int, flags: int, stream: int, payload: bytes = b"") -> bytes:
    return len(payload).to_bytes(3) + struct.pack(">BBI", kind, flags, stream) + payload


def reset(stream: int, code: int) -> bytes:
    return frame(RST_STREAM, 0, stream, code.to_bytes(4))


def credit(stream: int, size: int) -> bytes:
    return frame(WINDOW_UPDATE, 0, stream, size.to_bytes(4)) if size else b""


def settings(window: int) -> bytes:
    """Gives each stream `window` bytes, and the connection more than any test sends."""
    ours = frame(SETTINGS, 0, 0, struct.pack(">HI", INITIAL_WINDOW_SIZE, window))
    return ours + credit(0, 2**31 - 1 - DEFAULT_WINDOW)


class Codec:
    """One connection's header tables, and its peer's flow-control windows."""

    def __init__(self) -> None:
        self._encoder, self._decoder = hpack.Encoder(), hpack.Decoder(1 << 20)
        self._input = bytearray()
        self._block, self._block_flags = b"", 0
        self._initial = DEFAULT_WINDOW
        # Credit given, less data sent. Stream 0 is the connection.
        self._balance: dict[int, int] = {0: 0}
        self._owed = b""

    def headers(self, stream: int, fields: Mapping[str, str], end: bool = False) -> bytes:
        block = self._encoder.encode(list(fields.items()), huffman=False)
        frames = b""
        for at in range(0, len(block), MAX_PAYLOAD):
            kind, flags = (CONTINUATION, 0) if at else (HEADERS, END_STREAM * end)
            flags |= END_HEADERS * (at + MAX_PAYLOAD >= len(block))
            frames += frame(kind, flags, stream, block[at : at + MAX_PAYLOAD])
        return frames

    def data(self, stream: int, data: bytes) -> tuple[bytes, bytes]:
        """Returns the frames for as much data as the windows allow, and the remaining data."""
        balance = self._balance.setdefault(stream, 0)
        size = max(0, min(len(data), self._initial + balance, self.room()))
        self._balance[stream] -= size
        self._balance[0] -= size
        pieces = (data[at : min(at + MAX_PAYLOAD, size)] for at in range(0, size, MAX_PAYLOAD))
        return b"".join(frame(DATA, 0, stream, piece) for piece in pieces), data[size:]

    def room(self) -> int:
        """How much data the connection's window allows."""
        return DEFAULT_WINDOW + self._balance[0]

    def forget(self, stream: int) -> None:
        self._balance.pop(stream, None)

    def receive(self, data: bytes) -> Iterator[Frame]:
        self._input += data
        while len(self._input) >= (end := 9 + int.from_bytes(self._input[:3])):
            kind, flags, stream = struct.unpack_from(">BBI", self._input, 3)
            payload = bytes(self._input[9:end])
            del self._input[:end]
            fields: dict[str, str] = {}
            if kind in (HEADERS, CONTINUATION):
                self._block += payload
                self._block_flags |= flags
                if not flags & END_HEADERS:
                    continue
                block = self._decoder.decode(self._block, raw=True)
                kind, flags = HEADERS, self._block_flags
                fields = {name.decode(): value.decode() for name, value in block}
                self._block, self._block_flags = b"", 0
            elif kind == WINDOW_UPDATE:
                self._balance[stream] = self._balance.get(stream, 0) + int.from_bytes(payload)
            elif kind == SETTINGS and not flags & ACK:
                values = dict(struct.iter_unpack(">HI", payload))
                self._initial = values.get(INITIAL_WINDOW_SIZE, self._initial)
                self._owed += frame(SETTINGS, ACK, 0)
            elif kind == PING and not flags & ACK:
                self._owed += frame(PING, ACK, 0, payload)
            yield Frame(kind, flags, stream, payload, fields)

    def acknowledgements(self) -> bytes:
        owed, self._owed = self._owed, b""
        return owed
