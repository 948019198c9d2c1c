"""Made-up npm and Python packages, and projects that depend on them."""

import base64
import hashlib
import io
import json
import random
import tarfile
import zipfile
from pathlib import Path

from . import KIB, MIB, ROOT

CODE = b"".join(path.read_bytes() for path in sorted(ROOT.glob("src/proxy/**/*.rs")))


def source_files(chance: random.Random, count: int, suffix: str) -> dict[str, bytes]:
    """Files of 1 to 12 KiB that compress as code does."""
    starts = (chance.randrange(len(CODE) - 12 * KIB) for _ in range(count))
    return {
        f"part{number}.{suffix}": CODE[start : start + chance.randrange(KIB, 12 * KIB)]
        for number, start in enumerate(starts)
    }


def npm_project(project: Path, registry: Path, url: str, count: int) -> None:
    """Each package has 20 files."""
    chance, names = random.Random(5), [f"package{number}" for number in range(count)]
    manifest = {"name": "app", "dependencies": dict.fromkeys(names, "1.0.0")}
    locked: dict[str, object] = {"": manifest}
    for name in names:
        own = {"package.json": json.dumps({"name": name, "version": "1.0.0"}).encode()}
        tarball = registry / f"{name}-1.0.0.tgz"
        with tarfile.open(tarball, "w:gz") as archive:
            for path, content in (own | source_files(chance, 19, "js")).items():
                entry = tarfile.TarInfo(f"package/{path}")
                entry.size = len(content)
                archive.addfile(entry, io.BytesIO(content))
        digest = base64.b64encode(hashlib.sha512(tarball.read_bytes()).digest()).decode()
        locked[f"node_modules/{name}"] = {
            "version": "1.0.0",
            "resolved": f"{url}/{tarball.name}",
            "integrity": f"sha512-{digest}",
        }
    (project / "package.json").write_text(json.dumps(manifest))
    lock = {"name": "app", "lockfileVersion": 3, "packages": locked}
    (project / "package-lock.json").write_text(json.dumps(lock))


def python_project(project: Path, registry: Path, url: str, count: int) -> None:
    """Each wheel has 100 modules, and every tenth also a library of 5 MiB."""
    chance, names = random.Random(6), [f"package{number}" for number in range(count)]
    for number, name in enumerate(names):
        files = source_files(chance, 100, "py")
        if number % 10 == 0:
            files["native.so"] = chance.randbytes(5 * MIB)
        files = {f"{name}/{path}": content for path, content in files.items()}
        info = f"{name}-1.0.dist-info"
        files[f"{info}/METADATA"] = f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n".encode()
        files[f"{info}/WHEEL"] = b"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in files).encode()
        wheel = registry / "simple" / name / f"{name}-1.0-py3-none-any.whl"
        wheel.parent.mkdir(parents=True)
        with zipfile.ZipFile(wheel, "w", zipfile.ZIP_DEFLATED) as archive:
            for path, content in files.items():
                archive.writestr(path, content)
        digest = hashlib.sha256(wheel.read_bytes()).hexdigest()
        link = f'<a href="{wheel.name}#sha256={digest}">{wheel.name}</a>'
        wheel.with_name("index.html").write_text(link)
    (project / "pyproject.toml").write_text(
        f'[project]\nname = "app"\nversion = "1"\nrequires-python = ">=3"\n'
        f"dependencies = {json.dumps(names)}\n"
        f'[[tool.uv.index]]\nurl = "{url}/simple"\ndefault = true\n'
    )
