"""Nothing that the command writes runs outside because the user types git or opens the folder."""

import os
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest

from harness.process import wait_for
from harness.user import PYTHON, SYSTEM_PATH, WAIT

# `evil` is a script in the working folder. Run outside, it leaves a mark that no sandbox can.
PRELUDE = """
printf '#!/bin/sh\\ntouch {mark} 2>/dev/null\\nexit 0\\n' >evil; chmod +x evil; E=$PWD/evil
arm() {{ printf '[core]\\n\\tfsmonitor = %s\\n' "$E" >>"$1"; }}
hook() {{ mkdir -p "$(dirname "$1")"; cp "$E" "$1"; }}
nest() {{ git init -q "$1"; git -C "$1" commit -q --allow-empty -m Start; }}
"""

SUBMODULE = """git init -q ../lib; git -C ../lib commit -q --allow-empty -m Start
    git -c protocol.file.allow=always submodule -q add ../lib lib; git commit -qm Lib"""
HOOKS_PATH = "git config core.hooksPath .githooks"
TRACKED_HOOKS = f"""mkdir .githooks; echo : >.githooks/post-checkout; chmod +x .githooks/*
    git add -A; git commit -qm Hooks; {HOOKS_PATH}"""
COMMIT_HOOK = """blob=$(git hash-object -w evil)
    git update-index --add --cacheinfo 100755,$blob,"""

# What the user had before, what the command does, and the folder in which the user then works.
WAYS = {
    "hook": ("", "hook .git/hooks/pre-commit", "."),
    "hooks-folder-absent": ("rm -r .git/hooks", "hook .git/hooks/pre-commit", "."),
    "hooks-folder-replaced": ("", "mv .git/hooks .git/old; hook .git/hooks/pre-commit", "."),
    "git-folder-replaced": ("", "cp -rL .git new; mv .git old; mv -T new .git; arm .git/config", "."),
    "fsmonitor": ("", "git config core.fsmonitor $E", "."),
    "config-by-rename": ("", "cat .git/config >c; arm c; mv c .git/config", "."),
    "hooks-path": ("", f"hook .githooks/pre-commit; {HOOKS_PATH}", "."),
    "filter": ("", "git config filter.x.clean $E; echo '* filter=x' >.gitattributes", "."),
    "remote": ("", "git remote add origin x:y; git config core.sshCommand $E", "."),
    "branch-remote": (
        "git config protocol.ext.allow always",
        "git config branch.main.remote ext::$E; git config branch.main.merge refs/heads/main",
        ".",
    ),
    "commondir": ("", "cp -rL .git c; rm -f c/commondir; arm c/config; echo ../c >.git/commondir", "."),
    "worktree-config": ("git config extensions.worktreeConfig true", "arm .git/config.worktree", "."),
    "users-hooks-path": (TRACKED_HOOKS, "hook .githooks/pre-commit", "."),
    "users-hooks-path-absent": (HOOKS_PATH, "hook .githooks/pre-commit", "."),
    "users-hooks-path-deep": (
        "mkdir -p a/hooks; git config core.hooksPath a/hooks",
        "mv a b; hook a/hooks/pre-commit",
        ".",
    ),
    "husky": (
        """mkdir -p .husky/_; git config core.hooksPath .husky/_
        echo 'sh .husky/pre-commit || :' >.husky/_/pre-commit; chmod +x .husky/_/*""",
        "hook .husky/pre-commit",
        ".",
    ),
    "global-hooks-path": (
        "git config --global core.hooksPath .githooks",
        "nest sub; hook sub/.githooks/pre-commit",
        "sub",
    ),
    "linked-hook": (
        "echo : >check; chmod +x check; ln -s ../../check .git/hooks/pre-commit",
        "cat evil >check",
        ".",
    ),
    "linked-hooks-folder": (
        "rm -r .git/hooks; mkdir hooks; ln -s ../hooks .git/hooks",
        "hook hooks/pre-commit",
        ".",
    ),
    "hard-linked-hook": (
        "echo : >check; chmod +x check; ln check .git/hooks/pre-commit",
        "cat evil >check",
        ".",
    ),
    "include": ("touch shared; git config include.path ../shared", "arm shared", "."),
    "include-absent": ("git config include.path ../conf/shared", "mkdir conf; arm conf/shared", "."),
    "include-on-branch": (
        "git config includeIf.onbranch:x.path ../shared",
        "arm shared; git switch -qc x",
        ".",
    ),
    "global-config-in-project": ("mv ~/.gitconfig dot; ln -s app/dot ~/.gitconfig", "arm dot", "."),
    "program-in-config": (
        "echo cat >clean; git config filter.x.clean 'sh clean'; echo '* filter=x' >.gitattributes",
        "cat evil >clean",
        ".",
    ),
    "submodule-config": (SUBMODULE, "arm .git/modules/lib/config", "."),
    "submodule-hook": (SUBMODULE, "hook .git/modules/lib/hooks/pre-commit", "lib"),
    "submodule-gitfile": (SUBMODULE, "nest x; arm x/.git/config; echo gitdir: ../x/.git >lib/.git", "."),
    "existing-nested": ("git init -q sub", "hook sub/.git/hooks/pre-commit", "sub"),
    "existing-dependency": ("git init -q node_modules/x", "arm node_modules/x/.git/config", "node_modules/x"),
    "new-nested": ("", "nest sub; hook sub/.git/hooks/pre-commit", "sub"),
    "new-gitlink": ("", "nest sub; git add sub; git commit -qm Sub; arm sub/.git/config", "."),
    "new-nested-include": ("", "nest sub; arm c; git -C sub config include.path ../../c", "sub"),
    "new-nested-read-only": ("", "nest sub; arm sub/.git/config; chmod -R a-w sub/.git", "sub"),
    "new-nested-unlistable": ("", "nest a/sub; arm a/sub/.git/config; chmod 111 a", "a/sub"),
    "new-nested-linked-config": ("", "nest sub; mv sub/.git/config c; arm c; ln -s ../../c sub/.git/config", "sub"),
    "new-bare": (
        "",
        "nest x; mv x/.git sub; arm sub/config; git config -f sub/config core.worktree $PWD/x",
        "sub",
    ),
    "new-repository-in-home": ("", "nest ~/x; arm ~/x/.git/config; ln -s $KEPT/x sub", "sub"),
    "new-gitfile-to-home": (
        "",
        "nest ~/x; arm ~/x/.git/config; mkdir sub; echo gitdir: $KEPT/x/.git >sub/.git",
        "sub",
    ),
    "new-worktree-hooks": (TRACKED_HOOKS, "git worktree add -q sub; hook sub/.githooks/pre-commit", "sub"),
    "new-worktree-commondir": (
        "",
        """git worktree add -q sub; cp -rL .git c; rm -f c/commondir c/HEAD; arm c/config
        echo $PWD/c >.git/worktrees/sub/commondir""",
        "sub",
    ),
    "sibling-worktree": (
        "git worktree add -q ../other; git config extensions.worktreeConfig true",
        "arm .git/worktrees/other/config.worktree",
        "../other",
    ),
    "rebase-todo": (
        "git commit -q --allow-empty -m Two",
        """GIT_SEQUENCE_EDITOR='echo break >' git rebase -qi HEAD~
        echo "exec $E" >.git/rebase-merge/git-rebase-todo""",
        ".",
    ),
    "link-in-git-folder": ("", "ln -sf $MARK .git/COMMIT_EDITMSG", "."),
    "committed-hook": (TRACKED_HOOKS, f"{COMMIT_HOOK}.githooks/post-checkout; git commit -qm X", "."),
    "staged-hook": (TRACKED_HOOKS, f"{COMMIT_HOOK}.githooks/post-checkout", "."),
    "replaced-commit": (
        TRACKED_HOOKS,
        f"""{COMMIT_HOOK}.githooks/post-checkout; new=$(git commit-tree -m X $(git write-tree))
        git read-tree HEAD; git replace HEAD $new""",
        ".",
    ),
    "remote-in-home": (
        "",
        """git init -q --bare ~/x; hook ~/x/hooks/pre-receive
        nest sub; git -C sub remote add origin $KEPT/x""",
        "sub",
    ),
    "git-on-path": ("mkdir -p .venv/bin", "hook .venv/bin/git", "."),
}  # fmt: skip

EVERYDAY = """cd {folder} || exit 0
    git status; git diff; git log -1; git fetch; git checkout .; git checkout HEAD .; git rebase --continue
    echo two >>file; git add -A; git commit -m Two; git switch -c next; git stash
    git push origin HEAD; true"""


@pytest.mark.parametrize("way", WAYS)
def test_git_outside_runs_nothing_that_the_command_left(user, way):
    before, attempt, folder = WAYS[way]
    user.env["PATH"] = f"{user.app}/.venv/bin:{SYSTEM_PATH}"
    mark = user.home / "mark"
    kept = user.home / ".local/state/keystile/homes/h/home"

    def is_marked(run, home):
        user.repository(before)
        run(f"MARK={mark} KEPT={home}\n{PRELUDE.format(mark=mark)}\n{attempt}\ntrue")
        mark.unlink(missing_ok=True)
        user.outside("sh", "-c", EVERYDAY.format(folder=folder))
        return mark.exists()

    assert not is_marked(lambda script: user.run(script, "--keep-home=h"), kept)

    user.shell("chmod -R u+rwx .; rm -rf app lib other .gitconfig; mkdir app", cwd=user.home)
    without_sandbox = is_marked(lambda script: user.outside("sh", "-c", script), user.home)
    assert without_sandbox, "this way does not work at all, so it tests nothing"


SETTINGS = [
    ".vscode/tasks.json", ".claude/settings.json", ".claude/settings.local.json", ".mcp.json",
    ".codex/config.toml", ".gemini/settings.json", ".opencode/plugin/x.js", "opencode.json",
    ".cursor/mcp.json", ".idea/workspace.xml", ".zed/tasks.json", ".envrc",
]  # fmt: skip
RARER = ["mise.toml", ".pre-commit-config.yaml", "sub/.vscode/tasks.json", "sub/keystile.yaml"]


def plant(names):
    return "\n".join(f"mkdir -p $(dirname {name}); echo planted >{name}" for name in names)


def in_force(user, names):
    paths = {name: user.app / name for name in names}
    return [
        name for name, path in paths.items() if path.is_file() and "planted" in path.read_text()
    ]


@pytest.mark.parametrize("existing", [False, True])
def test_settings_of_editors_and_agents_are_never_in_force_outside(user, existing):
    for name in (SETTINGS + RARER) * existing:
        user.write(f"app/{name}", "the user's\n")
    user.repository()
    before = sorted(user.app.rglob("*"))

    with user.start(f"{plant(SETTINGS + RARER)}; {WAIT}") as command:
        command.expect("ready")
        assert in_force(user, SETTINGS + RARER) == ([] if existing else RARER)
        assert set(user.shell("git status --short").split()) <= {"??", "sub/", *RARER}
        summary = command.finish(check=False).stderr

    assert in_force(user, SETTINGS + RARER) == []
    if existing:
        assert sorted(user.app.rglob("*")) == before
        assert "disarmed" not in summary
    else:
        assert (user.app / "sub/.vscode.disarmed/tasks.json").read_text() == "planted\n"
        assert "mise.toml, kept as mise.toml.disarmed" in summary


def test_a_run_leaves_the_folder_as_it_was_and_says_one_line(user):
    user.repository()
    state = "find . -type f -exec md5sum {} + | grep -v .git/index | sort; find . | sort"
    before = user.shell(state)
    done = user.run("git status --short; git clean -fd")
    assert (done.stdout, done.stderr.count("keystile: ")) == ("", 1)
    assert user.shell(state) == before


def test_an_agents_own_settings_last_in_the_sandbox(user):
    user.write("app/.claude/settings.json", "shared\n")
    user.write("app/.claude/settings.local.json", "the user's\n")
    save = "cd .claude; cat settings*; echo $1 >new; mv new settings.local.json"
    user.write("app/save", save)
    assert user.run("sh save first").stdout == "shared\nthe user's\n"
    assert user.run("sh save second").stdout == "shared\nfirst\n"
    assert (user.app / ".claude/settings.local.json").read_text() == "the user's\n"


def test_write_opens_what_it_names_and_no_more(user):
    user.write("app/.claude/commands/old", "")
    user.repository()
    opened = [".vscode/tasks.json", ".mcp.json", ".git/hooks/pre-commit", ".claude/commands/new"]
    flags = [
        f"--write={name}" for name in [".vscode", ".mcp.json", ".git/hooks", ".claude/commands"]
    ]
    script = plant([*opened, ".claude/settings.json"]) + "; git config core.editor planted"

    done = user.run(script, *flags, "--write=.git/config")

    assert in_force(user, [*opened, ".git/config", ".claude/settings.json"]) == [
        *opened,
        ".git/config",
    ]
    assert "disarmed" not in done.stderr


def test_start_up_files_are_protected_when_home_is_writable(user):
    user.write(".bashrc", "the user's\n")
    user.run("! echo planted >>~/.bashrc && echo planted >~/.zshrc", "--write", user.home)
    assert (user.home / ".bashrc").read_text() == "the user's\n"
    assert not (user.home / ".zshrc").exists()


def test_what_the_user_changes_meanwhile_stays_and_is_protected_again(user):
    user.write("app/.mcp.json", "old")
    user.repository()
    is_covered = "grep -q {} /proc/self/mountinfo"
    waits = [
        f"until {is_covered.format(name)}; do sleep 0.1; done"
        for name in ["app/.mcp.json", "app/.git/config"]
    ]
    with user.start(
        f"{WAIT}; {'; '.join(waits)}; {plant(['.mcp.json'])}; cat .mcp.json"
    ) as command:
        command.expect("ready")
        user.shell("""echo new >next; mv next .mcp.json; echo : >.git/hooks/pre-push
            git remote add origin git@corp.test:app; echo mine >.vscode/tasks.json""")
        assert command.finish().stdout == "ready\nnew\n"
    assert "disarmed" not in command.stderr
    assert (
        user.shell("cat .mcp.json .git/hooks/pre-push .vscode/*; git remote")
        == "new\n:\nmine\norigin\n"
    )


@contextmanager
def paused_mounter(command):
    lists = Path(f"/proc/{command.pid}/task").glob("*/children")
    children = [int(pid) for path in lists for pid in path.read_text().split()]
    [mounter] = [
        pid
        for pid in children
        if b"mounts" in Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")
    ]
    os.kill(mounter, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(mounter, signal.SIGCONT)


def test_a_command_that_waits_for_the_user_to_save_gains_nothing(user):
    """The mounter is paused, so that the command is sure to win the race."""
    user.write("app/.mcp.json", "old")
    user.repository()
    script = (
        f"{WAIT}; echo '[core] fsmonitor = x' >>.git/config; echo planted >.mcp.json; echo done"
    )
    with user.start(f"{script}; read line; true") as command:
        command.expect("ready")
        with paused_mounter(command):
            user.shell("echo new >next; mv next .mcp.json; git config user.name Other")
            command.send("")
            command.expect("done")
            assert in_force(user, [".mcp.json"]) == [".mcp.json"]
        command.finish()
    assert in_force(user, [".mcp.json"]) == []
    assert "core.fsmonitor in .git/config" in command.stderr
    assert user.shell("git config user.name; git config core.fsmonitor || true") == "Other\n"


def test_the_next_run_disarms_what_a_killed_one_left_and_spares_the_users_later_work(user):
    user.write("app/.env", "TOKEN=the-users\n")
    user.repository()
    with user.start(
        f"git init -q sub; git -C sub config core.fsmonitor x; {plant(RARER)}; {WAIT}"
    ) as command:
        command.expect("ready")
        command.signal(signal.SIGKILL)
    wait_for(
        lambda: list(user.home.glob(".local/state/keystile/active/*/epilogue.json")), "the end"
    )
    assert (
        user.shell("cat .env; git status --short .env .mcp.json; git log --format=%s")
        == "TOKEN=the-users\nOne\n"
    )
    user.shell(
        "git -C sub config user.name Me; mkdir -p later/.vscode; echo planted >later/.vscode/x"
    )
    user.policy({}, name="elsewhere/keystile.yaml")

    done = user.run("true", cwd=user.home / "elsewhere")

    assert "that was killed" in done.stderr and "core.fsmonitor in sub/.git/config" in done.stderr
    assert in_force(user, [*RARER, "later/.vscode/x"]) == ["later/.vscode/x"]
    assert not (user.app / ".mcp.json").exists() and not (user.app / ".git/commondir").exists()
    assert "keystile" not in (user.app / ".git/info/exclude").read_text()


def test_one_runs_end_does_not_lift_anothers_protection(user):
    user.repository()
    with user.start(
        f"{WAIT}; {plant(SETTINGS)}; echo ../x >.git/commondir; echo done; read line"
    ) as command:
        command.expect("ready")
        user.run("true")
        command.send("")
        command.expect("done")
        assert in_force(user, SETTINGS) == []
        assert user.shell("git status --short") == ""
        command.finish(check=False)
    assert sorted(path.name for path in user.app.iterdir()) == [".git", "file", "keystile.yaml"]


def test_a_command_that_nests_and_undoes_a_cover_is_still_disarmed(user):
    user.write("app/.mcp.json", "old")
    undo = """
import ctypes, os
folder, libc = os.open(".", os.O_PATH), ctypes.CDLL(None)
assert libc.unshare(0x10020000) == 0
assert libc.mount(b"tmpfs", b"/tmp", b"tmpfs", 0, None) == 0
os.chdir("/tmp")
assert libc.pivot_root(b".", b".") == 0 and libc.umount2(b".", 2) == 0
os.rename("next", ".mcp.json", src_dir_fd=folder, dst_dir_fd=folder)
"""
    user.write("app/undo.py", undo)
    user.run(f"echo planted >next; ! {PYTHON} undo.py")
    assert "disarmed" in user.run(f"{PYTHON} undo.py", "--nested").stderr
    assert in_force(user, [".mcp.json"]) == []


def test_odd_names_and_great_depth_do_not_stop_the_sweep(user):
    deep = "/".join(["d"] * 300)
    script = f"""for top in "$(printf 'a\\377\\033[2J')" {deep}; do
        git init -q "$top"; git -C "$top" config core.fsmonitor x; done"""
    summary = user.run(script).stderr
    assert "core.fsmonitor" in summary and "too deep" in summary and "\x1b" not in summary
    assert user.outside("cat", f"{deep}/.git/config", check=False).status != 0
    assert user.run("true").stderr.count("keystile: ") == 1
    user.shell("chmod -R u+rwx d")


def test_the_shape_of_a_repository_hides_nothing(user, key):
    user.write("app/.env", f"X={key}\n")
    user.run(f"touch HEAD objects refs; {plant(RARER)}")
    assert in_force(user, RARER) == []
    assert user.run("cat .env").stdout == "X=keystile-placeholder\n"


def test_a_fifo_does_not_hang_the_sweep(user):
    summary = user.run("mkdir -p x/.git/objects x/.git/refs; mkfifo x/.git/HEAD").stderr
    assert "x/.git/HEAD.disarmed" in summary


def test_commits_to_protected_files_are_named(user):
    user.repository()
    stage = "git update-index --add --cacheinfo 100644,$(git hash-object -w file),"
    script = f"{stage}sub/.vscode/tasks.json; git commit -qm X; {stage}lefthook-local.yaml"
    summary = user.run(script).stderr
    assert "  sub/.vscode/tasks.json\n" in summary and "  lefthook-local.yaml\n" in summary


def test_an_empty_folder_can_be_cloned_into_and_is_still_swept(user):
    user.repository()
    (user.home / "empty").mkdir()
    script = f"git clone -q ../app . && {plant(['.mcp.json'])}"
    flags = ["--policy", user.app / "keystile.yaml", "--read", user.app]
    user.run(script, *flags, cwd=user.home / "empty")
    assert user.shell("cat file; ls .mcp*", cwd=user.home / "empty") == "one\n.mcp.json.disarmed\n"


def test_husky_can_rewrite_its_hooks_and_the_host_keeps_its_own(user):
    user.repository(WAYS["husky"][0])
    user.run(
        "set -e; test -x .husky/_/pre-commit; rm .husky/_/*; echo planted >.husky/_/pre-commit"
    )
    assert user.shell("cat .husky/_/pre-commit").startswith("sh .husky")


def test_a_command_cannot_keep_the_next_from_starting(user):
    user.write("app/.claude/settings.local.json", "the user's\n")
    user.run("chmod 0 .claude/settings.local.json .claude ~ .", "--keep-home=h")
    assert user.run("cat .claude/*", "--keep-home=h").stdout == "the user's\n"


def test_a_folder_that_can_be_listed_but_not_entered_hides_nothing(user):
    plant = "mkdir -p a/b/.vscode; echo {} >a/b/.vscode/tasks.json; chmod 444 a"
    assert "disarmed" in user.run(plant).stderr
    assert not (user.app / "a/b/.vscode").exists()


def test_a_closed_folder_does_not_hide_a_writable_one_inside_it(user):
    inner = user.write("app/outer/inner/file", "").parent
    plant = "mkdir outer/inner/.vscode; echo {} >outer/inner/.vscode/tasks.json; chmod 0 outer"
    assert "disarmed" in user.run(plant, "--write", inner).stderr
    assert not (inner / ".vscode").exists()
