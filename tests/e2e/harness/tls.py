"""Keeps one TLS connection's failure from showing on another.

A failed send leaves its error in OpenSSL's queue for the thread. CPython does not empty that, so
the thread's next call that has to wait raises the error, on whichever connection
(python/cpython#148594).
"""

import _ssl
import ctypes
import ssl
from collections.abc import Buffer

_clear_errors = ctypes.CDLL(getattr(_ssl, "__file__", None)).ERR_clear_error


class TidySocket(ssl.SSLSocket):
    def send(self, data: Buffer, flags: int = 0) -> int:
        try:
            return super().send(data, flags)
        except OSError:
            _clear_errors()
            raise
