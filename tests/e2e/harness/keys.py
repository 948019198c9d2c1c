"""Fake API keys, all with one marker so that a single search finds any leak."""

import base64
import secrets

_MARK = "r3alk3y"


def new_key() -> str:
    return f"{_MARK}-{secrets.token_hex(16)}"


def assert_no_key(text: str) -> None:
    assert _MARK not in text, f"a real key shows in:\n{text}"


def basic(user: str, password: str) -> str:
    return "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()
