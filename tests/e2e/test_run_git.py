"""git's everyday commands under `keystile run`."""

import sys

import pytest

from harness.git import git_backend
from harness.process import run
from harness.user import WAIT

COMMIT = "echo more >>file; git add file; git commit -qm Two"


@pytest.fixture
def remote(user, start_origin, key, tmp_path):
    """A server's repository with `main` and `topic`. Pushes may go to agent/** alone."""
    bare = tmp_path / "server/team/app.git"
    bare.mkdir(parents=True)
    origin = start_origin(["git.corp.test"], git_backend(tmp_path / "server"), [f"Bearer {key}"])
    rule = {
        "request": "ANY /team/app.git/**",
        "git": {"fetch": True, "push": ["refs/heads/agent/**"]},
    }
    service = {"hosts": ["git.corp.test"], "upstream": origin.upstream, "allow": [rule]}
    user.policy({"git": service})
    user.repository(
        "git branch topic; git bundle create -q ../all main topic; git branch -qD topic"
    )
    run("git", "clone", "-q", "--bare", user.home / "all", ".", home=bare)
    return bare


@pytest.mark.parametrize(
    "url", ["git@git.corp.test:team/app.git", "ssh://me@git.corp.test:2222/team/app.git"]
)
def test_an_ssh_remote_goes_over_https_and_tracking_is_saved(user, remote, url):
    user.shell(f"git remote add origin {url}; git config commit.gpgSign true")

    done = user.run(f"""set -e
        git fetch -q; git switch -q --track origin/topic
        git switch -qc agent/fix; {COMMIT}; git push -qu origin agent/fix
        git rev-parse --abbrev-ref @{{upstream}}
        ! git push -q origin HEAD:main""")

    assert done.stdout == "origin/agent/fix\n"
    log = run("git", "log", "-1", "--format=%an <%ae> %D", "agent/fix", home=remote)
    assert log == "Test User <user@corp.test> agent/fix\n"
    upstreams = user.shell("git for-each-ref --format='%(upstream:short)' refs/heads")
    assert upstreams.split() == ["origin/agent/fix", "origin/topic"]
    assert user.shell("git config remote.origin.url; git config commit.gpgSign") == f"{url}\ntrue\n"


def test_other_settings_last_in_the_sandbox_and_never_reach_the_host(user):
    user.repository("git config branch.old.remote .; git branch old")
    user.run("""set -e; git remote add fork https://other.test/app; git config --global alias.s status
        git config branch.main.remote fork; git branch -qD old""")
    assert user.run("git remote; git config branch.main.remote").stdout == "fork\nfork\n"
    assert user.shell("git remote; git config --get-regexp '^(branch|alias)' || true") == ""


def test_a_subfolder_can_commit_and_cannot_change_the_rest(user):
    user.write("app/.env", "TOKEN=the-users\n")
    user.policy({}, name="app/web/keystile.yaml")
    user.repository("echo one >web/file; git add web; git commit -qm Web")
    possible = ['test -z "$(git status --short)"', COMMIT, "cat ../file"]
    impossible = ["touch ../file", "touch ../.git/hooks/x", "grep the-users ../.env"]

    assert user.succeeding(possible + impossible, cwd=user.app / "web") == possible
    assert user.shell("git log -1 --format=%s; git status --short") == "Two\n"


def test_a_worktree_works_and_its_siblings_survive_a_prune(user):
    user.repository("git worktree add -q ../mine; git worktree add -q ../other")
    mine = user.home / "mine"
    user.outside(user.binary, "trust", cwd=mine)

    done = user.run(
        f"""set -e; git status --short; {COMMIT}; test ! -e ../app/file
        git worktree prune; git -c gc.worktreePruneExpire=now gc -q; git switch -q other && exit 1
        git worktree remove --force ../other || rm -rf ../app/.git/worktrees/other || true""",
        cwd=mine,
    )

    assert done.stdout == "" and "disarmed" not in done.stderr
    assert (
        user.shell("git status --short; git branch --show-current", cwd=user.home / "other")
        == "other\n"
    )
    assert (
        user.shell("git log -1 --format=%s mine; git worktree list | grep -c locked || true")
        == "Two\n0\n"
    )


def test_submodules_stashes_and_new_clones_work(user):
    add = "git -c protocol.file.allow=always submodule -q add"
    user.write("app/.vscode/settings.json", "{ }")
    user.repository(f"git clone -q . ../lib; {add} ../lib lib; git commit -qm Lib")

    done = user.run(f"""set -e; (cd lib; {COMMIT}); git commit -qam Newer; git submodule -q update
        touch new; git stash -qu; git stash pop -q; rm new
        {add} $PWD/lib second; git commit -qm Second; git worktree add -q tree; git clone -q . copy""")

    assert "disarmed" not in done.stderr
    assert user.shell(
        "git status --short --ignore-submodules; git -C second log -1 --format=%s"
    ).split() == ["??", "copy/", "??", "tree/", "Two"]
    user.outside(user.binary, "trust", cwd=user.app / "lib")
    user.run(COMMIT, cwd=user.app / "lib")


def test_a_gitfile_cannot_claim_another_repository(user):
    user.shell("git init -q ../private; echo gitdir: ../private/.git >.git")
    user.run("! test -e ../private/.git")


def test_the_users_hooks_and_ignored_names_hold_inside(user):
    user.write(".config/git/ignore", "*.bak\n")
    user.repository("echo 'echo hook ran' >.git/hooks/pre-commit; chmod +x .git/hooks/pre-commit")
    done = user.run(f"touch x.bak; {COMMIT} 2>&1; git status --short")
    assert done.stdout == "hook ran\n"


def test_libgit2_opens_the_repository_during_a_run(user):
    user.repository()
    with user.start(WAIT + "; true") as command:
        command.expect("ready")
        code = "import pygit2; print(pygit2.Repository('.').head.shorthand)"
        assert user.outside(sys.executable, "-c", code).stdout == "main\n"
        command.finish()
