"""Keeps one TLS connection's failure from showing on another.

A failed call leaves its error in OpenSSL's queue for the thread. CPython does not empty that, so
the thread's next call that has to wait raises the error, on whichever connection
(python/cpython#148594). So the queue is emptied before each call.
"""

import _ssl
import ctypes
import ssl
from collections.abc import Buffer
from typing import Any

_clear_errors = ctypes.CDLL(getattr(_ssl, "__file__", None)).ERR_clear_error


class TidySocket(ssl.SSLSocket):
    def do_handshake(self, block: bool = False) -> None:
        _clear_errors()
        super().do_handshake(block)

    def read(self, len: int = 1024, buffer: Any = None) -> bytes:
        """`recv` and `recv_into` call this."""
        _clear_errors()
        return super().read(len, buffer)

    def send(self, data: Buffer, flags: int = 0) -> int:
        _clear_errors()
        return super().send(data, flags)
