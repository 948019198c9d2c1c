"""The files of scripts/release, in a Debian root that debootstrap made and that has no Rust."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from harness.podman import ROOT
from harness.process import Process, run

# bubblewrap cannot work in a chroot, so the root is pivoted to.
ENTER = """
mount --bind . . && cd "$PWD"
mount --rbind /proc proc && mount --rbind /dev dev && mount --rbind /sys sys
pivot_root . mnt && cd / && umount --lazy /mnt
exec env -i PATH=/usr/local/bin:/usr/bin:/usr/sbin HOME=/root REAL_KEY="$REAL_KEY" sh -ec "$0"
"""
FILES = [
    "bin/keystile",
    "lib/systemd/system/keystile.service",
    "share/bash-completion/completions/keystile",
    "share/doc/keystile/DEPENDENCIES.txt",
    "share/keystile/apparmor-profile",
    "share/man/man1/keystile.1.gz",
    "share/man/man1/keystile-audit-verify.1.gz",
]


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    release = [ROOT / "scripts/release", "--binary", os.environ["KEYSTILE_BIN"], "--output", folder]
    # The fastest compression, since the binary under test is not optimised.
    env = {"CARGO_NET_OFFLINE": "true", "DPKG_DEB_COMPRESSOR_TYPE": "none"}
    subprocess.run(release, env=os.environ | env, check=True)
    return folder


@pytest.fixture
def debian(dist, key, tmp_path):
    """Runs a script as root in a fresh root, which has the release's files in /root/dist."""
    root = tmp_path / "debian"
    run("cp", "--archive", os.environ["E2E_DEBIAN_ROOT"], root, home=tmp_path)
    shutil.copytree(dist, root / "root/dist", ignore=lambda *_: ["keystile"])

    def shell(script):
        argv = ["unshare", "--mount", "sh", "-ec", ENTER, script]
        return Process(argv, root, {"REAL_KEY": key}).finish().stdout

    assert shell("command -v cargo rustc keystile bwrap || true") == ""
    yield shell
    shutil.rmtree(root)


def test_the_checksums_cover_every_file_and_the_list_names_licences(dist):
    checked = run("sha256sum", "--check", "SHA256SUMS", home=dist)
    assert checked.count(": OK") == len(os.listdir(dist)) - len(["SHA256SUMS", "keystile"]) == 3
    listed = (dist / "DEPENDENCIES.txt").read_text()
    assert "\nrustls 0.23" in listed
    assert ": None\n" not in listed
    assert "proptest" not in listed


def test_the_package_installs_and_a_user_gets_a_secret_attached(api, debian, tmp_path):
    debian("apt-get install --yes /root/dist/*.deb; useradd --create-home dev")
    assert set(FILES) <= {line.removeprefix("/usr/") for line in debian("dpkg -L keystile").split()}
    assert "ExecStart=/usr/bin/keystile serve" in debian(f"cat /usr/{FILES[1]}")

    app = tmp_path / "debian/home/dev/app"
    app.mkdir()
    (app / "ca.pem").write_text(Path(api.origin.upstream["ca_file"]).read_text())
    upstream = api.origin.upstream | {"ca_file": "ca.pem"}
    service = api.service | {"secret": "key", "upstream": upstream}
    policy = {"secrets": {"key": {"env": "REAL_KEY"}}, "services": {"api": service}}
    (app / "keystile.yaml").write_text(yaml.safe_dump(policy))
    as_user = "chown -R dev /home/dev; cd /home/dev/app; runuser --user dev -- keystile"
    assert "masked" in debian(f"{as_user} demo")
    curl = "curl --silent --fail https://api.corp.test/v1/items"
    assert '"ok": true' in debian(f"{as_user} run --policy keystile.yaml -- {curl}")
    assert (api.origin.lines(), api.origin.rejected) == (["GET /v1/items"], [])

    assert debian("dpkg --purge keystile >&2; find /usr /etc -name '*keystile*'") == ""


def test_the_package_links_its_profile_only_where_apparmor_can_read_it(debian):
    install = "apt-get install --yes --reinstall /root/dist/*.deb >&2"
    assert debian(f"{install}; ls /etc/apparmor.d/keystile || true") == ""
    apparmor = "mkdir -p /etc/apparmor.d/abi; touch /etc/apparmor.d/abi/4.0"
    assert "userns," in debian(f"{apparmor}; {install}; cat /etc/apparmor.d/keystile")
    assert debian("dpkg --remove keystile >&2; ls /etc/apparmor.d") == "abi\n"


def test_the_tarball_unpacks_into_usr_local(debian):
    debian("tar -xzf /root/dist/*.tar.gz -C /usr/local --strip-components 1")
    assert "masked" in debian(f"cd /usr/local; ls {' '.join(FILES)} >&2; keystile demo")
