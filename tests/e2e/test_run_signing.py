"""`run.sign`: git signs inside, with a key that stays outside."""

import hashlib
import json
from pathlib import Path

import pytest
import yaml

from harness.user import UID

KEY = ".ssh/signing"


@pytest.fixture
def signer(user):
    """Makes a key, a policy that signs with it, and a repository."""

    def make(options="-t ed25519 -N ''", run={"sign": "signing"}):
        user.repository(f"mkdir ~/.ssh; ssh-keygen -q {options} -f ~/{KEY}")
        public = (user.home / f"{KEY}.pub").read_text()
        user.write("signers", f"user@corp.test {public}")
        user.shell("git config --global gpg.ssh.allowedSignersFile ~/signers")
        secrets = {"signing": {"file": str(user.home / KEY)}}
        path = user.write("app/keystile.yaml", yaml.safe_dump({"version": 1, "secrets": secrets, "run": run}))
        user.outside(user.binary, "trust", path)
        return user

    return make


@pytest.fixture
def user(user, stack):
    """ssh-keygen refuses a uid that has no name, so the test's user gets one."""
    passwd = user.write("passwd", Path("/etc/passwd").read_text() + f"tester:x:{UID}:{UID}::{user.home}:/bin/sh\n")
    named = 'mount --bind "$0" /etc/passwd && exec "$@"'
    user.become = ["unshare", "--mount", "sh", "-c", named, passwd, *user.become]
    return user


def signatures(user):
    logs = (user.home / ".local/state/keystile/runs").glob("*.jsonl")
    records = [json.loads(line) for log in logs for line in log.read_text().splitlines()]
    return [record for record in records if record["event"] == "sign"]


@pytest.mark.parametrize("kind", ["ed25519", "ecdsa -b 256", "ecdsa -b 521", "rsa"])
def test_git_outside_verifies_a_commit_and_a_tag_that_were_signed_inside(kind, signer):
    user = signer(f"-t {kind} -N ''")
    # The repository's own settings name a key and a program that the sandbox lacks.
    user.shell("git config user.signingkey ABCD1234; git config gpg.format openpgp")

    inside = user.run(f"""set -e
        git commit -q --allow-empty -m Unsigned
        git commit -q --allow-empty -S -m Signed
        git tag -s v1 -m Release
        git log --format=%G? -2
        ! cat ~/{KEY} {user.home}/{KEY}""")

    assert inside.stdout.split() == ["G", "N"]
    user.shell("git verify-commit HEAD; git verify-tag v1")
    commit, tag = signatures(user)
    tree, parent, head = user.shell("git rev-parse HEAD^{tree} HEAD~ HEAD").split()
    assert (commit["kind"], commit["object"], commit["parents"]) == ("commit", tree, [parent])
    assert (tag["kind"], tag["object"]) == ("tag", head)
    assert commit["key"] == user.shell(f"ssh-keygen -lf ~/{KEY}.pub").split()[1]
    payload = user.shell("git cat-file tag v1").partition("-----BEGIN")[0]
    assert tag["sha256"] == hashlib.sha256(payload.encode()).hexdigest()


def test_the_users_wish_to_sign_every_commit_holds_through_a_long_rebase(signer):
    user = signer()
    user.shell("""
        git commit -qam Policy
        for n in $(seq 215); do git commit -q --allow-empty -m $n; done
        git config --global commit.gpgsign true""")

    user.run("git rebase -q --force-rebase --keep-empty HEAD~215")

    assert user.shell("git log --format=%G? -215").split() == ["G"] * 215
    assert len(signatures(user)) == 215


def test_nothing_but_a_commit_or_a_tag_is_signed(signer):
    user = signer()
    commit = user.shell("git cat-file commit HEAD")
    login = "\0\0\0\x20" + "s" * 32 + "\x32\0\0\0\x03git\0\0\0\x0essh-connection"
    texts = {
        "login": login,
        "certificate": "certificate version 0.1\npusher t <t@corp.test> 1 +0000\n\n",
        "empty": "",
        "prefixed": f"x{commit}",
        "no-committer": commit.replace("committer", "other"),
        "suffixed": commit + login,
    }
    for name, text in (texts | {"commit": commit}).items():
        user.write(f"app/{name}", text)
    post = "curl -sf --data-binary @{} https://keystile.internal/v1/sign"
    commands = [it.format(name) for name in texts for it in ("keystile -Y sign -n git -f k {}", post)]

    honest = "keystile -Y sign -n git -f k commit"
    assert user.succeeding([*commands, "keystile -Y sign -n file -f k commit", honest]) == [honest]

    assert len(signatures(user)) == 1
    check = "ssh-keygen -Y check-novalidate -s commit.sig -n {} <commit"
    user.shell(f"{check.format('git')}; ! {check.format('file')}")


def test_without_the_setting_git_is_told_why(signer):
    user = signer(run={})

    done = user.run("git -c gpg.format=ssh -c gpg.ssh.program=keystile commit --allow-empty -Skey -m x", status=128)

    assert "signing needs `run.sign`" in done.stderr
    assert signatures(user) == []


def test_a_key_with_a_passphrase_stops_the_run_and_says_so(signer):
    done = signer("-t ed25519 -N passphrase").run("echo started", status=2)

    assert "the secret `signing` has a passphrase" in done.stderr
    assert done.stdout == ""
