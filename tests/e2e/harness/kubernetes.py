"""A real etcd and kube-apiserver. They validate objects and issue tokens, and run no pods."""

import json
import secrets
import ssl
import tempfile
import urllib.request
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import yaml

from harness.pki import Certificate, make_leaf
from harness.process import DEADLINE, Arg, Process, free_port, run


class Kubernetes:
    """Listens at `url`, which is also its tokens' issuer, under RBAC.

    Tests share one, so each works in a `namespace()` of its own.
    """

    def __init__(self, folder: Path, ca: Certificate) -> None:
        self.home = Path(tempfile.mkdtemp(prefix="kubernetes-", dir=folder))
        self.port = free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.url = f"https://{self.address}"
        self.ca_file = ca.cert
        self.admin_token = secrets.token_hex(16)
        self.kubeconfig = self.home / "kubeconfig"
        self._leaf = make_leaf(ca, ["localhost", "kubernetes.default.svc", "127.0.0.1"])

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            etcd = self._start_etcd(stack)
            self._start_api_server(stack, etcd)
            self._stack = stack.pop_all()
        self._write_kubeconfig()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def kubectl(self, *args: Arg) -> str:
        """Runs kubectl as the administrator. It must succeed."""
        return run("kubectl", "--kubeconfig", self.kubeconfig, *args, home=self.home)

    def apply(self, manifests: str, *args: Arg) -> Process:
        """Applies YAML text. An unknown field or a warning is a failure; see `status`."""
        path = self.home / f"{secrets.token_hex(4)}.yaml"
        path.write_text(manifests)
        argv: list[Arg] = ["kubectl", "--kubeconfig", self.kubeconfig, "apply", "-f", path]
        argv += ["--validate=strict", "--warnings-as-errors", *args]
        return Process(argv, self.home).finish(check=False)

    def call(self, path: str, body: object = None, token: str | None = None) -> Any:
        """A GET, or with `body` a POST, as the administrator or as `token`. Raises HTTPError."""
        headers = {
            "Authorization": f"Bearer {token or self.admin_token}",
            "Content-Type": "application/json",
        }
        data = None if body is None else json.dumps(body).encode()
        tls = ssl.create_default_context(cafile=self.ca_file)
        direct = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls)
        )
        request = urllib.request.Request(self.url + path, data, headers)
        with direct.open(request, timeout=DEADLINE) as response:
            is_json = response.headers.get_content_type().endswith("json")
            return json.load(response) if is_json else response.read().decode()

    def namespace(self, labels: Mapping[str, str] = {}) -> str:
        """Makes a namespace with a new name, and the default account that pods need."""
        name = f"test-{secrets.token_hex(4)}"
        self.call("/api/v1/namespaces", {"metadata": {"name": name, "labels": labels}})
        self.service_account(name, "default")
        return name

    def service_account(self, namespace: str, name: str) -> None:
        self.call(f"/api/v1/namespaces/{namespace}/serviceaccounts", {"metadata": {"name": name}})

    def token(
        self, namespace: str, account: str, audience: str | None = None, pod: str | None = None
    ) -> str:
        """A token as the kubelet projects it. Without `audience` it is for the API server."""
        spec: dict[str, object] = {"audiences": [audience] if audience else []}
        if pod:
            spec["boundObjectRef"] = {"apiVersion": "v1", "kind": "Pod", "name": pod}
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token"
        return str(self.call(path, {"spec": spec})["status"]["token"])

    def _start_etcd(self, stack: ExitStack) -> str:
        clients, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        argv = ["etcd", "--data-dir=etcd", "--unsafe-no-fsync"]
        argv += [f"--listen-client-urls={clients}", f"--advertise-client-urls={clients}"]
        argv += [f"--listen-peer-urls={peers}", f"--initial-advertise-peer-urls={peers}"]
        argv += [f"--initial-cluster=default={peers}"]
        stack.enter_context(Process(argv, self.home)).expect("ready to serve client requests")
        return clients

    def _start_api_server(self, stack: ExitStack, etcd: str) -> None:
        (self.home / "accounts.key").write_text(run("openssl", "genrsa", "2048", home=self.home))
        (self.home / "tokens.csv").write_text(f"{self.admin_token},admin,admin,system:masters\n")
        flags = {
            "etcd-servers": etcd,
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "secure-port": self.port,
            "endpoint-reconciler-type": "none",
            "service-cluster-ip-range": "10.96.0.0/16",
            "tls-cert-file": self._leaf.cert,
            "tls-private-key-file": self._leaf.key,
            "authorization-mode": "RBAC",
            "token-auth-file": "tokens.csv",
            "service-account-key-file": "accounts.key",
            "service-account-signing-key-file": "accounts.key",
            "service-account-issuer": self.url,
        }
        argv = ["kube-apiserver", *(f"--{name}={value}" for name, value in flags.items())]
        server = stack.enter_context(Process(argv, self.home))
        server.until(self._is_ready, "readiness")

    def _is_ready(self) -> bool:
        try:
            return bool(self.call("/readyz") == "ok")
        except OSError:
            return False

    def _write_kubeconfig(self) -> None:
        cluster = {"server": self.url, "certificate-authority": str(self.ca_file)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "admin", "user": {"token": self.admin_token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
            "current-context": "test",
        }
        self.kubeconfig.touch(mode=0o600)
        self.kubeconfig.write_text(yaml.safe_dump(config))
