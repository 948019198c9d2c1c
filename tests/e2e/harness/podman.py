"""Real podman with storage of its own, and as much of a kubelet as the sidecar's manifest needs."""

import json
import os
import shutil
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from harness.network import Namespace
from harness.process import Arg, Process
from harness.sandbox import CLIENTS

ROOT = Path(__file__).parents[3]
IMAGE, BASE = "localhost/keystile:dev", "localhost/agent:dev"

# No image can be pulled. The base is nearly empty, and borrows this machine's programs.
BORROWED = ["--volume", "/usr:/usr:ro"]

CONFIG = """
[containers]
default_ulimits = ["nofile=4096:4096", "nproc=4096:4096"]
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "file"
"""


class Podman:
    def __init__(self, folder: Path) -> None:
        self.home = Path(tempfile.mkdtemp(prefix="podman-", dir=folder))
        (self.home / "containers.conf").write_text(CONFIG)

    def __enter__(self) -> Self:
        # Separate from `home`, since podman accepts only a short path here.
        self._run_root = tempfile.TemporaryDirectory(prefix="podman-")
        return self

    def __exit__(self, *_: object) -> None:
        self.run("pod", "rm", "--all", "--force", "--time=0")
        self.run("rmi", "--all", "--force")
        self._run_root.cleanup()

    def run(self, *args: Arg, check: bool = True) -> Process:
        argv: list[Arg] = ["podman", "--root", self.home / "storage"]
        argv += ["--runroot", self._run_root.name, "--tmpdir", f"{self._run_root.name}/tmp"]
        env = {"CONTAINERS_CONF": str(self.home / "containers.conf")}
        return Process([*argv, *args], self.home, env).finish(check)

    def build(self) -> None:
        """Builds the shipped Dockerfile's `prebuilt` stage around the binary under test."""
        base = self.home / "base"
        (base / "etc/ssl/certs").mkdir(parents=True)
        for name in ("bin", "sbin", "lib", "lib64"):
            (base / name).symlink_to(f"usr/{name}")
        for name in ("etc/protocols", "etc/ssl/certs/ca-certificates.crt"):
            shutil.copy(f"/{name}", base / name)
        (base / "Dockerfile").write_text("FROM scratch\nCOPY . /\n")
        offline = ["build", "--pull-never", "--network=none", "--layers=false"]
        self.run(*offline, "--tag", BASE, base)

        context = self.home / "context"
        (context / "dist").mkdir(parents=True)
        shutil.copy(os.environ["KEYSTILE_BIN"], context / "dist/keystile")
        shutil.copy(ROOT / ".dockerignore", context)
        options: list[Arg] = ["--file", ROOT / "deploy/Dockerfile", "--target=prebuilt"]
        options += [f"--build-arg=BASE_IMAGE={BASE}", "--tag", IMAGE, *BORROWED]
        self.run(*offline, *options, context)


class Pod:
    """Runs a pod's containers with the users, privileges and mounts that its `spec` gives them."""

    def __init__(
        self, podman: Podman, spec: dict[str, Any], data: Mapping[str, Mapping[str, str]], dns: str
    ) -> None:
        """`data` holds the content of each ConfigMap and Secret, by name."""
        self._podman, self._spec, self._data = podman, spec, data
        self.home = Path(tempfile.mkdtemp(prefix="pod-", dir=podman.home.parent))
        self._name = self.home.name
        (self.home / "resolv.conf").write_text(f"nameserver {dns}\n")
        for volume in spec["volumes"]:
            self._make_volume(volume)

    def __enter__(self) -> Self:
        shared = "ipc,net,uts" + (",pid" if self._spec.get("shareProcessNamespace") else "")
        self._podman.run("pod", "create", "--network=none", f"--share={shared}", self._name)
        self._podman.run("pod", "start", self._name)
        infra = self._podman.run("pod", "inspect", "--format={{.InfraContainerID}}", self._name)
        pid = self._podman.run("inspect", "--format={{.State.Pid}}", infra.stdout.strip())
        self.namespace = Namespace(int(pid.stdout), self.home)
        return self

    def __exit__(self, *_: object) -> None:
        self._podman.run("pod", "rm", "--force", "--time=0", self._name)

    def start(self, container: dict[str, Any], wait: bool) -> None:
        security = self._spec["securityContext"] | container["securityContext"]
        args: list[Arg] = ["run", "--pull=never", "--pod", self._name, f"--detach={not wait}"]
        args += ["--name", f"{self._name}-{container['name']}"]
        args += [f"--user={security['runAsUser']}:{security['runAsGroup']}"]
        args += [f"--cap-drop={name}" for name in security["capabilities"]["drop"]]
        args += [f"--cap-add={name}" for name in security["capabilities"].get("add", [])]
        if not security["allowPrivilegeEscalation"]:
            args += ["--security-opt=no-new-privileges"]
        if security.get("readOnlyRootFilesystem"):
            args += ["--read-only", "--read-only-tmpfs=false"]
        args += ["--volume", f"{self.home}/resolv.conf:/etc/resolv.conf:ro"]
        for mount in container.get("volumeMounts", []):
            mode = "ro" if mount.get("readOnly") else "rw"
            args += ["--volume", f"{self.home}/{mount['name']}:{mount['mountPath']}:{mode}"]
        for source in container.get("envFrom", []):
            variables = self._data[source["configMapRef"]["name"]]
            args += [f"--env={name}={value}" for name, value in variables.items()]
        for variable in container.get("env", []):
            # The only `valueFrom` in use is the pod's name.
            args += [f"--env={variable['name']}={variable.get('value', self._name)}"]
        if "workingDir" in container:
            args += ["--workdir", container["workingDir"]]
        if "command" in container:
            args += ["--entrypoint", json.dumps(container["command"])]
        if container["image"] == BASE:
            args += [*BORROWED, "--volume", f"{sys.base_prefix}:/python:ro"]
            args += ["--volume", f"{CLIENTS}:/clients:ro"]
        self._podman.run(*args, container["image"], *container.get("args", []))

    def exec(self, container: str, *argv: Arg, check: bool = True) -> Process:
        return self._podman.run("exec", f"{self._name}-{container}", *argv, check=check)

    def logs(self, container: str) -> Process:
        return self._podman.run("logs", f"{self._name}-{container}")

    def stop(self, container: str) -> int:
        """Sends SIGTERM, and returns the exit status."""
        self._podman.run("stop", "--time=60", f"{self._name}-{container}")
        return int(self._podman.run("wait", f"{self._name}-{container}").stdout)

    def _make_volume(self, volume: dict[str, Any]) -> None:
        folder = self.home / volume["name"]
        folder.mkdir()
        if "emptyDir" in volume:
            folder.chmod(0o777)
            return
        source = volume.get("configMap", {}).get("name") or volume["secret"]["secretName"]
        for name, content in self._data[source].items():
            (folder / name).write_text(content)
