"""A Linux guest's kernel, and an initramfs that holds a few of this machine's programs."""

import os
import re
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path

MODULES = ["virtio_ring", "virtio", "virtio_mmio", "failover", "net_failover", "virtio_net"]

INIT = """#!/bin/busybox sh
/bin/busybox --install -s /bin
mount -t proc proc /proc
mount -t devtmpfs dev /dev
# Each round loads those whose dependencies are loaded.
for round in 1 2 3; do for module in /*.ko; do insmod $module 2>/dev/null; done; done
ip link set lo up
ip link set eth0 up
ip address add $address peer $gateway dev eth0
ip route add default via $gateway
echo nameserver $gateway >/etc/resolv.conf
sh /test.sh
reboot -f
"""


def kernel() -> Path:
    return next(Path(os.environ["E2E_KERNEL"]).glob("boot/vmlinuz-*"))


def make_initramfs(folder: Path, script: str, files: Mapping[str, str]) -> Path:
    """The guest runs `script`, with busybox, curl and keystile, and then stops."""
    root, archive = folder / "root", folder / "initramfs"

    def add(path: str) -> Path:
        inside = root / path.lstrip("/")
        inside.parent.mkdir(parents=True, exist_ok=True)
        return inside

    programs = {name: shutil.which(name, path=os.defpath) for name in ("busybox", "curl")}
    for name, path in (programs | {"keystile": os.environ["KEYSTILE_BIN"]}).items():
        assert path, f"{name} is missing"
        shutil.copy(path, add(f"bin/{name}"))
        # For a static program, ldd fails and lists nothing.
        needed = subprocess.run(["ldd", path], capture_output=True, text=True, check=False).stdout
        for library in re.findall(r"(/\S+) \(0x", needed):
            shutil.copy(library, add(library))
    for module in MODULES:
        shutil.copy(next(kernel().parents[1].rglob(f"{module}.ko")), root)
    texts = {"init": INIT, "test.sh": script, **files}
    for name, text in texts.items():
        add(name).write_text(text)
    (root / "init").chmod(0o755)
    for name in ("proc", "dev", "etc"):
        (root / name).mkdir(exist_ok=True)
    with archive.open("wb") as output:
        pack = "find . | busybox cpio -o -H newc"
        subprocess.run(["sh", "-ec", pack], cwd=root, stdout=output, check=True)
    return archive
