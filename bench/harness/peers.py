"""The proxies. Each has one thread, verifies the origin, adds the secret and logs every request."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from . import DOMAIN, HOST, LOOPBACK, SECRET
from .certificates import Authority
from .server import Command, configure, nginx

KEYSTILE = "keystile"
OTHERS = ("nginx", "haproxy", "squid")

Json = dict[str, object]


@dataclass(frozen=True)
class Job:
    """What a proxy is started for."""

    origin_port: int
    # The authority that it verifies the origin with.
    trust: Path
    http2_from_client: bool = False
    http2_to_origin: bool = False
    hosts: Sequence[str] = (HOST,)
    # The rest is for Keystile alone.
    policy: Json | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    state: Path | None = None

    def service(self, host: str, allow: Sequence[str], **keys: object) -> Json:
        upstream = {"address": f"{LOOPBACK}:{self.origin_port}", "ca_file": str(self.trust)}
        usual = {"hosts": f"{host}:{self.origin_port}", "secret": "key", "upstream": upstream}
        return usual | {"allow": allow, **keys}

    def usual_policy(self, **keys: object) -> Json:
        allow = ["GET /{small,large,protocol,ready}", "GET /{gzip,events}/**", "POST /upload/*"]
        host = HOST if len(self.hosts) == 1 else f"*.{DOMAIN}"
        service = self.service(host, allow, deny=["ANY /private/**"], **keys)
        return {"secrets": {"key": {"env": "KEY"}}, "services": {"api": service}}


@dataclass(frozen=True)
class Place:
    """Where it runs."""

    folder: Path
    port: int
    admin_port: int
    authority: Authority
    binary: Path


def keystile(job: Job, place: Place) -> Command:
    (place.folder / "keystile.yaml").write_text(json.dumps(job.policy or job.usual_policy()))
    flags = {
        "--policy": "keystile.yaml",
        "--listen": f"{LOOPBACK}:{place.port}",
        "--admin": f"{LOOPBACK}:{place.admin_port}",
        "--threads": 1,
        "--state-dir": job.state or "state",
        "--audit-log": "requests.log",
        "--ca-cert": place.authority.cert,
        "--ca-key": place.authority.key,
    }
    words = [place.binary, "serve", *(f"{flag}={value}" for flag, value in flags.items())]
    return Command(words, {"KEY": SECRET, **job.env})


def nginx_peer(job: Job, place: Place) -> Command:
    own = {"http2": "http2" if job.http2_from_client else "", "stars": "*" * len(SECRET)}
    return nginx("nginx-peer.conf", place.folder, **own, **values(job, place))


def haproxy(job: Job, place: Place) -> Command:
    http2 = "alpn h2" if job.http2_to_origin else ""
    config = configure("haproxy.cfg", place.folder, http2=http2, **values(job, place))
    return Command(["haproxy", "-db", "-f", config])


def squid(job: Job, place: Place) -> Command:
    (place.folder / "hosts").write_text("".join(f"{LOOPBACK} {host}\n" for host in job.hosts))
    own = {"ca_cert": place.authority.cert, "ca_key": place.authority.key, "domain": DOMAIN}
    config = configure("squid.conf", place.folder, **own, **values(job, place))
    # Started by root, it writes its logs as another user.
    place.folder.chmod(0o777)
    return Command(["squid", "-N", "-n", "bench", "-f", config])


def values(job: Job, place: Place) -> Json:
    return {
        "folder": place.folder,
        "port": place.port,
        "leaf": place.authority.leaf,
        "host": HOST,
        "origin_port": job.origin_port,
        "trust": job.trust,
        "secret": SECRET,
    }


@dataclass(frozen=True)
class Peer:
    command: Callable[[Job, Place], Command]
    # A forward proxy, which takes CONNECT and mints certificates.
    intercepts: bool
    log: str = "requests.log"


PEERS = {
    KEYSTILE: Peer(keystile, intercepts=True),
    "nginx": Peer(nginx_peer, intercepts=False),
    "haproxy": Peer(haproxy, intercepts=False, log="output"),
    "squid": Peer(squid, intercepts=True),
}
