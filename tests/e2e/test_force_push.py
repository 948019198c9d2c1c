"""Force pushes, with real git on both sides of the gateway."""

import gzip
import json
import random
import re
import subprocess
from types import SimpleNamespace

import pygit2
import pytest

from harness.agent import Agent, manage
from harness.git import AUTHOR, GITHUB_URL, clone_and_commit, git_backend
from harness.keys import basic
from harness.origin import Response
from harness.process import run

HISTORIES = 60


def rule(**git):
    return {"request": "ANY /acme/app.git/**", "git": git}


ANY_REF = rule(push=["refs/**"])


@pytest.fixture
def host(remote, start_origin, tmp_path, key):
    """Like `git_host`, with a `wrap` that a test can put round the backend."""
    backend = git_backend(tmp_path / "repositories")
    host = SimpleNamespace(wrap=lambda request, backend: backend(request))
    host.origin = start_origin(
        ["github.com"], lambda it: host.wrap(it, backend), [basic("x-access-token", key)]
    )
    return host


@pytest.fixture
def start(host, serve):
    """Starts a gateway with these rules beside the preset's, and a sandbox."""

    def start(*allow, **keys):
        service = {"preset": "github-git", "upstream": host.origin.upstream}
        gateway = serve(service | {"also_allow": list(allow or [ANY_REF])} | keys)
        sandbox = gateway.sandbox()

        def git(*args, check=True):
            return sandbox.run("git", *AUTHOR, "-C", "app", *args, check=check)

        return SimpleNamespace(gateway=gateway, sandbox=sandbox, git=git)

    return start


def pushed_once(it):
    clone_and_commit(it.sandbox, 100)
    it.git("push")
    return it


def own_fetches(gateway):
    return [record for record in gateway.audit("request") if "push_id" in record]


def pushes_seen(host):
    posts = [
        it for it in host.origin.seen if it.line.endswith("POST /acme/app.git/git-receive-pack")
    ]
    return [it for it in posts if it.body != b"0000"]


def random_history(number, rng):
    """A script for `git fast-import`, with merges, several roots, and dates in any order."""
    size, is_skewed, script = rng.randint(2, 24), rng.random() < 0.5, ""
    words = " ".join(f"{rng.getrandbits(40):x}" for _ in range(40))
    for index in range(size):
        time = 1_700_000_000 + (rng.randrange(10**6) if is_skewed else index)
        message = f"{words} {'+' * rng.randrange(40)} {index}"
        script += f"commit refs/all/{number}/{index}\nmark :{number * 100 + index + 1}\n"
        script += f"committer t <t@corp.test> {time} +0000\ndata {len(message)}\n{message}\n"
        count = min(index, rng.choices([0, 1, 2, 3], [1, 20, 6, 1])[0])
        parents = rng.sample(range(max(0, index - 4), index), count)
        for word, parent in zip(["from", "merge", "merge"], parents, strict=False):
            script += f"{word} :{number * 100 + parent + 1}\n"
        if rng.random() < 0.8:
            text = f"{words}\n{index}\n"
            script += f"M 644 inline file\ndata {len(text)}\n{text}\n"
    return size, script


def as_version_0(request, backend):
    del request.headers["Git-Protocol"]
    return backend(request)


@pytest.mark.parametrize("variant", ["plain", "filter", "version-0", "bitmaps", "sha256"])
def test_the_verdict_on_random_histories_is_that_of_merge_base(variant, start, host, tmp_path):
    it, rng = start(), random.Random(variant)
    server, client = tmp_path / "repositories/acme/app.git", it.sandbox.home / "app"
    run("rm", "-r", server, home=tmp_path / "seed")

    def git(folder, *args, **options):
        done = subprocess.run(
            ["git", "-C", folder, *args], text=True, capture_output=True, check=False, **options
        )
        assert not done.stderr or done.returncode == 0, done.stderr
        return done

    for folder in (server, client):
        hash_name = "sha256" if variant == "sha256" else "sha1"
        git(tmp_path, "init", "--bare", f"--object-format={hash_name}", folder)
    git(server, "config", "uploadpack.allowFilter", str(variant == "filter"))
    if variant == "version-0":
        host.wrap = as_version_0
    sizes, scripts = zip(*(random_history(n, rng) for n in range(HISTORIES)), strict=True)
    git(client, "fast-import", "--quiet", input="".join(scripts))
    cases, known = [], []
    for number, size in enumerate(sizes):
        old, new = rng.sample(range(size), 2)
        if rng.random() < 0.6:
            old, new = sorted([old, new])
        cases.append(
            (f"refs/all/{number}/{old}", f"refs/all/{number}/{new}", f"refs/heads/{number}")
        )
        known.append(f"refs/all/{number}/{old}:refs/heads/{number}")
        others = rng.sample(range(size), rng.randrange(3))
        known += [f"refs/all/{number}/{at}:refs/heads/other/{number}/{at}" for at in others]
    git(client, "push", "--quiet", server, *known)
    # With a bitmap, git reuses deltas against commits that only the origin has.
    git(client, "repack", "-adfq", "-b" if variant == "bitmaps" else "--no-write-bitmap-index")

    expected, fast_forwards = {}, 0
    for old, new, ref in cases:
        is_ancestor = git(client, "merge-base", "--is-ancestor", old, new).returncode == 0
        pushed = it.git("push", "--force", GITHUB_URL, f"{new}:{ref}", check=False)

        assert (pushed.status == 0) == is_ancestor, str(pushed)
        assert is_ancestor or f"discarding commits from `{ref}`" in pushed.stderr, str(pushed)
        expected[ref] = new if is_ancestor else old
        fast_forwards += is_ancestor

    assert (
        git(server, "rev-parse", *expected).stdout
        == git(client, "rev-parse", *expected.values()).stdout
    )
    assert 15 < fast_forwards < HISTORIES - 15
    assert len(pushes_seen(host)) == fast_forwards
    asked = [it.body for it in host.origin.seen if it.target.endswith("/git-upload-pack")]
    assert len(asked) > HISTORIES - fast_forwards - 15
    assert (variant == "filter") == all(b"filter tree:0" in body for body in asked)
    assert (variant == "bitmaps") == any(b"deepen 1" in body for body in asked)


def test_an_ordinary_push_asks_the_origin_nothing_and_an_amended_one_is_refused(
    start, host, remote
):
    it = pushed_once(start())
    assert own_fetches(it.gateway) == []
    before = remote("rev-parse", "main")

    it.git("commit", "--amend", "-m", "Other words")
    refused = it.git("push", "--force", check=False)

    assert re.search(
        r"remote rejected.*main.*Keystile.*discarding commits.*force: true", refused.stderr
    )
    assert remote("rev-parse", "main") == before
    assert len(pushes_seen(host)) == 1
    [record] = it.gateway.audit("request", verdict="deny")
    assert [
        (r["push_id"], r["method"], r["path"], r["secret"]) for r in own_fetches(it.gateway)
    ] == [
        (record["id"], "GET", "/acme/app.git/info/refs", "key"),
        (record["id"], "POST", "/acme/app.git/git-upload-pack", "key"),
    ]


def test_force_on_the_rule_lets_history_and_tags_change_there_alone(start, remote):
    it = pushed_once(start(rule(push=["refs/heads/agent/*", "refs/tags/tmp"], force=True), ANY_REF))
    it.git("push", "origin", "HEAD~:refs/tags/v1", "HEAD~:refs/tags/tmp", "HEAD:agent/x")

    moved = it.git("push", "--force", "origin", "HEAD:refs/tags/v1", check=False)
    it.git("push", "--force", "origin", "HEAD:refs/tags/tmp", "HEAD~:agent/x")
    assert own_fetches(it.gateway) == []
    mixed = it.git("push", "--force", "origin", "HEAD:agent/x", "HEAD~:main", check=False)

    assert "moving the tag `refs/tags/v1`" in moved.stderr
    assert "discarding commits from `refs/heads/main`" in mixed.stderr
    assert remote("rev-parse", "v1", "agent/x", "tmp") == remote(
        "rev-parse", "main~", "main~", "main"
    )


def test_a_rule_without_fetch_still_gets_its_proof_and_a_refused_ref_gets_none(host, remote, serve):
    service = {"hosts": "github.com", "inject": {"basic": "x-access-token"}}
    allow = [rule(push=["refs/heads/agent/*"])]
    gateway = serve(service | {"upstream": host.origin.upstream, "allow": allow})
    sandbox = gateway.sandbox()
    bare = remote("rev-parse", "--absolute-git-dir").strip()
    sandbox.run("git", "clone", bare, "app")
    git = ["git", *AUTHOR, "-C", "app"]
    for message in "ab":
        sandbox.run(*git, "commit", "--allow-empty", "-m", message)
    sandbox.run(*git, "push", GITHUB_URL, "HEAD:refs/heads/agent/a", "HEAD~2:refs/heads/agent/b")

    refused = sandbox.run(*git, "push", GITHUB_URL, "HEAD:main", check=False)
    assert "pushing to `refs/heads/main`" in refused.stderr
    assert own_fetches(gateway) == []

    sandbox.run(*git, "push", GITHUB_URL, "HEAD:agent/b")
    assert len(own_fetches(gateway)) == 2
    assert gateway.offline("replay", "audit.jsonl").status == 0
    assert sandbox.run(*git, "fetch", GITHUB_URL, check=False).status != 0


def test_a_forced_push_waits_for_a_person_and_a_fast_forward_does_not(start, remote):
    it = pushed_once(start(ask=[rule(force=True)]))
    it.git("commit", "--amend", "-m", "Other words")

    with it.sandbox.start("git", "-C", "app", "push", "--force") as push:
        [held] = push.until(lambda: manage(it.gateway, "approvals", "list"), "an approval")
        assert "force-push refs/heads/main" in json.dumps(
            manage(it.gateway, "approvals", "show", held["id"])
        )
        assert remote("log", "-1", "--format=%s", "main") == "Add data\n"
        it.gateway.command("approvals", "approve", held["id"], "--admin", it.gateway.admin)
        push.finish()

    assert remote("log", "-1", "--format=%s", "main") == "Other words\n"
    assert len(it.gateway.audit("approval", action="requested")) == 1


def test_a_shallow_clone_merges_and_fast_forwards(start, remote):
    it = pushed_once(start())
    it.git("push", "origin", "HEAD~:refs/heads/old")
    it.sandbox.run("rm", "-rf", "app")
    it.sandbox.run("git", "clone", "--depth=1", GITHUB_URL)
    it.git("checkout", "-b", "side")
    it.git("commit", "--allow-empty", "-m", "Side")
    it.git("checkout", "main")
    it.git("merge", "--no-ff", "side")

    it.git("push")
    # The clone lacks the commit that `old` has, so git cannot tell that this only adds to it.
    it.git("push", "--force", "origin", "HEAD:old")

    assert remote("rev-parse", "old", "main") == it.git("rev-parse", "HEAD", "HEAD").stdout


def test_an_origin_that_offers_filters_and_refuses_ours_is_asked_without(start, remote):
    remote("config", "uploadpack.allowFilter", "true")
    remote("config", "uploadpackfilter.allow", "false")
    it = pushed_once(start())
    it.git("push", "origin", "HEAD~:refs/heads/old")

    it.git("push", "origin", "HEAD:old")

    assert remote("rev-parse", "old") == remote("rev-parse", "main")


def test_a_large_push_that_needs_the_origin_waits_on_disk_and_arrives_whole(start, remote):
    it = pushed_once(start())
    it.git("push", "origin", "HEAD~:refs/heads/old")
    (it.sandbox.home / "app/data").write_bytes(random.Random(2).randbytes(60 << 20))
    it.git("-c", "core.compression=0", "commit", "-am", "More")
    peak = it.gateway.memory()["VmHWM"]

    it.git("-c", "core.compression=0", "push", "origin", "HEAD:old")

    assert remote("rev-parse", "old") == it.git("rev-parse", "HEAD").stdout
    assert len(own_fetches(it.gateway)) == 2
    assert it.gateway.memory()["VmHWM"] - peak < 30 << 20


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (Response(b"no", 403), "answered the gateway's fetch with 403"),
        (Response(b"<html>"), "does not answer in git's smart protocol"),
        (Response(b"000dpackfile\n0009\x01PACK"), "sent no whole pack"),
    ],
)
def test_a_push_that_the_origin_cannot_prove_is_refused_with_the_cause(
    answer, cause, start, host, remote
):
    it = pushed_once(start())
    it.git("push", "origin", "HEAD~:refs/heads/old")
    host.wrap = lambda it, backend: (
        answer if it.target.endswith("/git-upload-pack") else backend(it)
    )

    refused = it.git("push", "origin", "HEAD:old", check=False)

    assert "cannot be proved" in refused.stderr and cause in refused.stderr
    assert remote("rev-parse", "old") == remote("rev-parse", "main~")
    assert len(it.gateway.audit("request", code="unprovable_push")) == 1


def test_a_damaged_push_is_refused_and_another_clients_encoding_is_not(start, host, remote):
    it = pushed_once(start())
    [honest] = pushes_seen(host)
    pushed = remote("rev-parse", "main").strip()
    remote("update-ref", "refs/heads/main", "main~")
    commands, _, _ = honest.body.partition(b"PACK")

    def send(body, **headers):
        connection = Agent(it.gateway).connect("github.com")
        headers["Content-Type"] = "application/x-git-receive-pack-request"
        connection.request("POST", honest.target, body, headers)
        answer = connection.getresponse().read()
        connection.close()
        return answer.decode()

    def flipped(at):
        return honest.body[:at] + bytes([honest.body[at] ^ 1]) + honest.body[at + 1 :]

    for body, cause in [
        (commands, "it is cut short"),
        (honest.body[:-30], "it is cut short"),
        (flipped(len(honest.body) - 1), "its checksum is wrong"),
        (flipped(len(commands) + 40), "corrupt"),
        (commands + b"PACK\0\0\0\2\0\0\0\1\xb0" + b"\xff" * 5 + b"\x7f", "more than 16 GiB"),
        (commands + b"PACK\0\0\0\2\0\0\0\1\x90\xff\xff\x7f", "larger than 4 MiB"),
    ]:
        assert re.search(f"ng refs/heads/main .*Keystile.*{cause}", send(body))
    assert pushes_seen(host) == [honest]

    # libgit2 names each delta's base by its id, and JGit compresses the whole request.
    repository = pygit2.Repository(it.sandbox.home / "app")
    builder = pygit2.PackBuilder(repository)
    builder.add_recur(pygit2.Oid(hex=pushed))
    builder.write(it.sandbox.home)
    [pack] = it.sandbox.home.glob("*.pack")
    compressed = gzip.compress(commands + pack.read_bytes())
    assert "ok refs/heads/main" in send(compressed, **{"Content-Encoding": "gzip"})
    assert remote("rev-parse", "main").strip() == pushed
