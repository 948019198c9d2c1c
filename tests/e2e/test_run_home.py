"""Kept homes, and the policy's `run` section."""

import json

from harness.user import SYSTEM_PATH, WAIT


def homes(user):
    return json.loads(user.outside(user.binary, "home", "list", "--json").stdout)


def test_a_kept_home_lasts_and_holds_nothing_of_the_hosts(user, key):
    user.write(".claude/.credentials.json", key)
    user.policy({}, name="other/keystile.yaml")
    count = "echo x >>~/count; wc -l <~/count; ! test -e ~/.claude"

    def counts(*flags, **options):
        return int(user.run(count, *flags, **options).stdout)

    assert [counts(), counts()] == [1, 1]
    assert [counts("--keep-home=project"), counts("--keep-home=project")] == [1, 2]
    assert counts("--keep-home=project", cwd=user.home / "other") == 1
    assert [counts("--keep-home=work"), counts("--keep-home=work", cwd=user.home / "other")] == [
        1,
        2,
    ]
    assert not (user.home / "count").exists()


def test_homes_are_listed_and_removed_but_not_while_in_use(user):
    user.write("precious/file", "text")
    fill = "mkdir -p ~/a/b; head -c 100000 /dev/zero >~/a/b/c; ln -s $HOME/precious ~/link; chmod -R a-w ~/a"
    remove = [user.binary, "home", "remove", "work"]
    with user.start(f"{fill}; {WAIT}; test -e ~/second", "--keep-home=work") as first:
        first.expect("ready")
        user.run("test -e ~/a/b/c && touch ~/second", "--keep-home=work")
        assert "in use" in user.outside(*remove, check=False).stderr
        first.finish()

    [home] = homes(user)
    assert (home["name"], home["folder"]) == ("work", str(user.app)) and home["bytes"] >= 100000
    user.outside(*remove)
    assert homes(user) == [] and (user.home / "precious/file").exists()
    assert "no kept home" in user.outside(*remove, check=False).stderr
    assert user.outside(user.binary, "home", "remove", "..", check=False).status == 2


def test_no_link_in_a_kept_home_is_followed(user):
    user.write("precious/file", "text")
    user.write(".local/bin/tool", "#!/bin/sh\necho tool\n", 0o755)
    user.env["PATH"] = f"{user.home}/.local/bin:{SYSTEM_PATH}"
    user.repository()
    links = """set -e; cd
        mv .config a; ln -s /oldroot$HOME/precious .config; mv .local b; ln -s $HOME/app .local
        mv .pki c; ln -s ../../../../../../precious .pki; ln -sf $HOME/app/file .gitconfig"""
    user.run(links, "--keep-home=h")

    done = user.run("tool; rm ~/.gitconfig; git config user.name", "--keep-home=h")

    assert done.stdout == "tool\nTest User\n"
    assert [path.name for path in (user.home / "precious").iterdir()] == ["file"]
    assert user.shell("git status --short") == ""


def test_the_run_section_saves_the_flags(user):
    user.write("docs/page", "page\n")
    section = "run: {home: project, read: [~/docs], write: [../cache], env: [WANTED, UNSET, A=b]}\n"
    policy = user.app / "keystile.yaml"
    policy.write_text(policy.read_text() + section)
    user.outside(user.binary, "trust")
    user.env |= {"WANTED": "wanted", "MORE": "more"}

    done = user.run("cat ~/docs/page; touch ../cache/x ~/kept; echo $WANTED $A $MORE", "--env=MORE")

    assert done.stdout == "page\nwanted b more\n"
    assert (user.home / "cache/x").exists()
    user.run("test -e ~/kept")
