"""Puts the tests' programs on an ordinary user's PATH, as if that user had installed them."""

import os
import shutil
import subprocess
from pathlib import Path

from harness.user import SYSTEM_PATH, User


def node_modules() -> Path:
    return Path(os.environ["E2E_NODE_MODULES"])


def install(user: User, *programs: str) -> None:
    folders = [_folder(user, program) for program in programs]
    user.env["PATH"] = ":".join([*map(str, folders), SYSTEM_PATH])


def _folder(user: User, program: str) -> Path:
    match program:
        case "cargo":
            return _rust(user)
        case "yarn-1":
            return _linked(user, "yarn", node_modules() / "yarn/bin/yarn.js")
        case "yarn":
            return _linked(user, "yarn", node_modules() / "@yarnpkg/cli-dist/bin/yarn.js")
        case "bun":
            # The package's install script, which is not run, would move it into place.
            return _linked(user, "bun", next(node_modules().glob("@oven/bun-linux-*/bin/bun")))
        case "micromamba":
            (user.root / "mamba").mkdir()
            return Path(shutil.copy(_which(program), user.root / "mamba")).parent
        case _:
            return _which(program).parent


def _which(program: str) -> Path:
    path = shutil.which(program)
    assert path, f"{program} is missing"
    return Path(path)


def _linked(user: User, name: str, target: Path) -> Path:
    folder = user.root / "links"
    folder.mkdir(exist_ok=True)
    (folder / name).symlink_to(target)
    return folder


def _rust(user: User) -> Path:
    """The toolchain may be in root's home, so it is mounted where the user can reach it."""
    sysroot = subprocess.check_output(["rustc", "--print", "sysroot"], text=True).strip()
    mount_point = user.root / "rust"
    mount_point.mkdir()
    mount = 'mount --bind "$0" "$1" && shift && exec "$@"'
    user.become = ["unshare", "--mount", "sh", "-c", mount, sysroot, str(mount_point), *user.become]
    return mount_point / "bin"
