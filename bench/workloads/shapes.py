"""Policies of any size, in the shapes that people write, each with ten calls that it allows.

The calls are spread evenly through the policy, so its first rules are no more use than its last.
"""

import hashlib
from collections.abc import Callable
from dataclasses import replace

from harness import DOMAIN, HOST, SECRET
from harness.pairs import Call, Side
from harness.peers import Job, Json

CALLS = 10
KEY: Json = {"key": {"env": "KEY"}}


def one_service(job: Job, size: int) -> Side:
    """One rule in five is a `deny`."""
    allow = [rule(n) for n in range(size) if n % 5]
    deny = [f"ANY /rules/team{n % 40:02}/*/secret{n:05}/**" for n in range(0, size, 5)]
    policy: Json = {"secrets": KEY, "services": {"api": job.service(HOST, allow, deny=deny)}}
    calls = [Call(path(n if n % 5 else n + 1)) for n in spread(size)]
    return Side(replace(job, policy=policy), calls)


def many_services(job: Job, size: int) -> Side:
    policy: Json = {"secrets": KEY, "services": services(job, size)}
    return Side(replace(job, policy=policy), [Call(path(n), host(n)) for n in spread(size)])


def many_secrets(job: Job, size: int) -> Side:
    return with_secrets(job, size, host)


def secrets_on_one_host(job: Job, size: int) -> Side:
    """As with a key for each team: every response from the host is searched for all of them."""
    return with_secrets(job, size, lambda _: HOST)


def with_secrets(job: Job, size: int, host: Callable[[int], str]) -> Side:
    """The origin accepts one secret, so the secrets of the called services all have that value."""
    env = {f"KEY{n}": token(n) for n in range(size)} | {f"KEY{n}": SECRET for n in spread(size)}
    policy = {
        "secrets": {f"key{n}": {"env": f"KEY{n}"} for n in range(size)},
        "services": {
            f"service{n}": job.service(host(n), [rule(n)], secret=f"key{n}") for n in range(size)
        },
    }
    calls = [Call(path(n), host(n)) for n in spread(size)]
    return Side(replace(job, policy=policy, env=env), calls)


def many_roles(job: Job, size: int) -> Side:
    """Each has a service of its own, and takes a static token or an address of its network."""

    def role(n: int) -> Json:
        identify = [{"token": f"token{n}"}, {"network": f"10.{n // 256}.{n % 256}.0/24"}]
        return {"services": [f"service{n}"], "identify": identify}

    policy = {
        "secrets": KEY | {f"token{n}": {"env": f"TOKEN{n}"} for n in range(size)},
        "services": services(job, size),
        "roles": {f"role{n}": role(n) for n in range(size)},
    }
    env = {f"TOKEN{n}": token(n) for n in range(size)}
    calls = [Call(path(n), host(n), token(n)) for n in spread(size)]
    return Side(replace(job, policy=policy, env=env), calls)


SHAPES: dict[str, Callable[[Job, int], Side]] = {
    "rules in one service": one_service,
    "services": many_services,
    "services, each with a secret": many_secrets,
    "services on one host, each with a secret": secrets_on_one_host,
    "roles": many_roles,
}


def services(job: Job, size: int) -> Json:
    return {f"service{n}": job.service(host(n), [rule(n)]) for n in range(size)}


def spread(size: int) -> range:
    step = size // CALLS
    return range(step - 1, size, step)


# Numbers are padded, so that a request is as long under a small policy as under a large one.
def rule(n: int) -> str:
    return f"GET|POST /rules/team{n % 40:02}/*/thing{n:05}/**"


def path(n: int) -> str:
    return f"/rules/team{n % 40:02}/widgets/thing{n:05}/comments"


def host(n: int) -> str:
    return f"service{n:05}.{DOMAIN}"


def token(n: int) -> str:
    return "bench-" + hashlib.sha256(b"%d" % n).hexdigest()[:34]
