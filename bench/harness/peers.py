"""The proxies. Each verifies the origin and adds the secret. All but nono log every request."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from . import DOMAIN, HOST, LOOPBACK, SECRET
from .certificates import Authority
from .server import Command, configure, nginx

KEYSTILE = "keystile"
OTHERS = ("nono", "nginx", "haproxy", "squid")
# nono closes each connection after one request.
KEEPING_ALIVE = (KEYSTILE, "nginx", "haproxy", "squid")
NONO_OFFLINE = {"NONO_NO_UPDATE_CHECK": "1"}

Json = dict[str, object]


@dataclass(frozen=True)
class Job:
    """The configuration that a workload needs from a proxy."""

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

    def service(self, host: str, allow: Sequence[object], **keys: object) -> Json:
        upstream = {"address": f"{LOOPBACK}:{self.origin_port}", "ca_file": str(self.trust)}
        usual = {"hosts": f"{host}:{self.origin_port}", "secret": "key", "upstream": upstream}
        return usual | {"allow": allow, **keys}

    def usual_policy(self, **keys: object) -> Json:
        allow = ["GET /{small,large,protocol,ready}", "GET /{gzip,events}/**", "POST /upload/*"]
        host = HOST if len(self.hosts) == 1 else f"*.{DOMAIN}"
        service = self.service(host, allow, deny=["ANY /private/**"], **keys)
        return {"secrets": {"key": {"env": "KEY"}}, "services": {"api": service}}


@dataclass(frozen=True)
class Instance:
    """The folder, ports, CA and binary of one proxy process."""

    folder: Path
    port: int
    admin_port: int
    authority: Authority
    binary: Path


def keystile(job: Job, instance: Instance) -> Command:
    (instance.folder / "keystile.yaml").write_text(json.dumps(job.policy or job.usual_policy()))
    flags = {
        "--policy": "keystile.yaml",
        "--listen": f"{LOOPBACK}:{instance.port}",
        "--admin": f"{LOOPBACK}:{instance.admin_port}",
        "--threads": 1,
        "--state-dir": job.state or "state",
        "--audit-log": "requests.log",
        "--ca-cert": instance.authority.cert,
        "--ca-key": instance.authority.key,
    }
    words = [instance.binary, "serve", *(f"{flag}={value}" for flag, value in flags.items())]
    return Command(words, {"KEY": SECRET, **job.env})


def nono(job: Job, instance: Instance) -> Command:
    paths = ["/small", "/large", "/ready", "/events/**"]
    api = {
        "upstream": f"https://{HOST}:{job.origin_port}",
        "credential_key": "env://KEY",
        "inject_header": "Authorization",
        "credential_format": "Bearer {}",
        "env_var": "API_KEY",
        "tls_ca": str(job.trust),
        "endpoint_rules": [{"method": "GET", "path": path} for path in paths],
    }
    profile = instance.folder / "nono.json"
    network = {"custom_credentials": {"api": api}}
    profile.write_text(json.dumps({"meta": {"name": "bench"}, "network": network}))
    flags = {
        "--port": instance.port,
        "--profile": profile,
        "--credential": "api",
        "--max-connections": 0,
        "--proxy-ca-cert": instance.authority.cert,
        "--proxy-ca-key": instance.authority.key,
    }
    words = ["nono", "proxy", "--no-auth", *(f"{flag}={value}" for flag, value in flags.items())]
    return Command(words, {"KEY": SECRET, "HOME": str(instance.folder), **NONO_OFFLINE})


def nginx_peer(job: Job, instance: Instance) -> Command:
    own = {"http2": "http2" if job.http2_from_client else "", "stars": "*" * len(SECRET)}
    return nginx("nginx-peer.conf", instance.folder, **own, **values(job, instance))


def haproxy(job: Job, instance: Instance) -> Command:
    http2 = "alpn h2" if job.http2_to_origin else ""
    config = configure("haproxy.cfg", instance.folder, http2=http2, **values(job, instance))
    return Command(["haproxy", "-db", "-f", config])


def squid(job: Job, instance: Instance) -> Command:
    (instance.folder / "hosts").write_text("".join(f"{LOOPBACK} {host}\n" for host in job.hosts))
    own = {"ca_cert": instance.authority.cert, "ca_key": instance.authority.key, "domain": DOMAIN}
    config = configure("squid.conf", instance.folder, **own, **values(job, instance))
    # Started by root, it writes its logs as another user.
    instance.folder.chmod(0o777)
    return Command(["squid", "-N", "-n", "bench", "-f", config])


def values(job: Job, instance: Instance) -> Json:
    return {
        "folder": instance.folder,
        "port": instance.port,
        "leaf": instance.authority.leaf,
        "host": HOST,
        "origin_port": job.origin_port,
        "trust": job.trust,
        "secret": SECRET,
    }


@dataclass(frozen=True)
class Peer:
    command: Callable[[Job, Instance], Command]
    # A forward proxy, which takes CONNECT and mints certificates.
    intercepts: bool
    log: str | None = "requests.log"


PEERS = {
    KEYSTILE: Peer(keystile, intercepts=True),
    "nono": Peer(nono, intercepts=True, log=None),
    "nginx": Peer(nginx_peer, intercepts=False),
    "haproxy": Peer(haproxy, intercepts=False, log="output"),
    "squid": Peer(squid, intercepts=True),
}
