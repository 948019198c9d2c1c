"""The policy and origins with which the data in `released/` was made, and is opened again."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import parse_qs

from harness.gateway import Gateway
from harness.keys import basic
from harness.origin import Origin, Request, Response, json_response
from harness.pki import Certificate
from harness.process import Arg

FOLDER = Path(__file__).parents[1] / "released"
# The token endpoint's URL is part of what is stored.
TOKEN_PORT = 19_900
HOSTS = ["api.corp.test", "private.corp.test", "blocked.corp.test"]


@dataclass(frozen=True)
class Deployment:
    gateway: Gateway
    # The refresh tokens that the gateway has presented.
    presented: list[str]


@contextmanager
def deployment(
    folder: Path, ca: Certificate, state: Path, flags: Sequence[Arg]
) -> Iterator[Deployment]:
    presented: list[str] = []

    def rotate(request: Request) -> Response:
        presented.extend(parse_qs(request.body.decode())["refresh_token"])
        tokens = {"access_token": "access-token", "refresh_token": f"{presented[-1]}-rotated"}
        return json_response(tokens | {"token_type": "Bearer", "expires_in": 3600})

    login, address = basic("agent", "client-secret"), ("127.0.0.1", TOKEN_PORT)
    env = {"CLIENT": "client-secret", "FIRST": "refresh-token", "SSL_CERT_FILE": str(ca.cert)}
    with (
        Origin(ca, ["localhost"], rotate, [login], address=address),
        Origin(ca, HOSTS, lambda _: json_response({}), ["Bearer access-token"]) as origin,
        Gateway(folder, policy(origin), env, flags, state=state) as gateway,
    ):
        yield Deployment(gateway, presented)


def policy(origin: Origin) -> dict[str, object]:
    oauth2 = {
        "token_url": f"https://localhost:{TOKEN_PORT}/token",
        "client_id": "agent",
        "client_secret": "client",
        "refresh_token": "first",
    }
    usual = {"secret": "token", "upstream": origin.upstream}
    return {
        "secrets": {
            "client": {"env": "CLIENT"},
            "first": {"env": "FIRST"},
            "token": {"oauth2": oauth2},
        },
        "services": {
            "api": usual
            | {
                "hosts": ["api.corp.test", "blocked.corp.test"],
                "allow": [
                    "GET /teams/${team}",
                    {"request": "GET /once", "limits": {"requests": 1}},
                ],
                "deny": [{"request": "GET /teams/*", "after": ["private"]}],
            },
            "private": usual | {"hosts": ["private.corp.test"], "allow": ["GET /**"]},
        },
        "roles": {
            "agent": {"services": ["api", "private"], "params": ["team"], "limits": {"refusals": 5}}
        },
    }
