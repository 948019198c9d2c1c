"""Files in the working folder that hold secrets show placeholders."""

import os

import pytest

from harness.keys import new_key
from harness.user import WAIT

SEARCH = "! grep -rsi -D skip 'r3alk''3y' . ~ /run/keystile/git"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_dotenv_shows_placeholders_and_is_never_harmed(user, api, key, encoding, newline):
    user.policy({"api": api.service})
    text = f"API_KEY={key}\nPORT=3000\nDB_PASSWORD=hunter2\nNOTE=see {key}\n"
    content = text.replace("\n", newline).encode(encoding)
    (user.app / ".env").write_bytes(content)

    done = user.run(
        "cat .env; for try in 'tee .env' 'rm .env' 'mv .env x'; do $try && exit 1; done </dev/null; true"
    )

    assert done.stdout.lstrip("\ufeff").splitlines() == [
        "API_KEY=keystile-placeholder",
        "PORT=3000",
        "DB_PASSWORD=keystile-placeholder",
        "NOTE=see keystile-placeholder",
    ]
    assert (user.app / ".env").read_bytes() == content


def test_no_usual_location_shows_a_secret(user, key):
    other = new_key()
    files = {
        "web/.env.local": f"X={other}",
        ".env.example": f"X={key}",
        ".envrc": f"export TOKEN={other}",
        ".npmrc": f"//npm.corp.test/:_authToken={other}",
        ".mcp.json": f'{{"env": {{"TOKEN": "{other}"}}}}',
        ".claude/settings.local.json": f'{{"env": {{"X": "{key}"}}}}',
        ".vscode/launch.json": f'{{"env": {{"X": "{key}"}}}}',
        "deploy/prod.tfvars": f'password = "{other}"',
        "id_ed25519": f"-----BEGIN OPENSSH PRIVATE KEY-----\n{other}\n",
        ".pgpass": f"db:5432:app:me:{other}",
        "config/variables": f"TOKEN={other}",
        "config/git": f"[http]\nextraHeader = Authorization: Bearer {other}",
    }
    user.repository(f"""git remote add origin https://me:{other}@git.corp.test/app
        git config http.extraHeader 'AUTHORIZATION: basic {other}'; git config include.path ../config/git
        git config url.https://{other}@git.corp.test/.insteadOf corp:
        git clone -q . node_modules/x; git -C node_modules/x remote set-url origin https://{other}@git.corp.test/x
        git clone -q . sub; git -C sub remote set-url origin https://{other}@git.corp.test/sub""")
    for name, text in files.items():
        user.write(f"app/{name}", text + "\n")
    (user.app / ".env").symlink_to("config/variables")
    os.link(user.app / "web/.env.local", user.app / "copy")

    done = user.run(f"git remote get-url origin; git config -l >/dev/null && {SEARCH}")

    assert done.stdout == "https://keystile-placeholder@git.corp.test/app\n"


def test_a_command_cannot_hide_a_secret_file_from_the_next_run(user):
    user.write("app/web/.env", f"TOKEN={new_key()}\n")
    user.run("mkdir node_modules; ! mv web node_modules/ && chmod 0 web")
    user.run(f"chmod 755 web; {SEARCH}")
    user.shell("chmod 0 web")
    user.run(f"chmod 755 web; {SEARCH}")


def test_no_commit_puts_placeholders_in_a_tracked_file(user):
    user.write("app/.env", "TOKEN=abc\nSECRET=a-value-longer-than-any-placeholder\n")
    user.repository()

    done = user.run(
        "cat .env >&2; git status --short; echo two >file; git add -A; git commit -qam Two"
    )

    assert done.stdout == "" and "abc" not in done.stderr.splitlines()[0]
    assert user.shell("git show --name-only --format=; git status --short") == "file\n"


@pytest.mark.parametrize("save", ["cat next >.env", "mv next .env"])
def test_a_change_from_outside_shows_without_its_secrets(user, save):
    user.write("app/.env", "PORT=1\n")
    # A rename lifts the mount for a moment, so the mount counts only once the change was seen.
    is_new = "grep -q PORT=2 .env"
    changed = f"{is_new} && grep -q app/.env /proc/self/mountinfo && {is_new}"
    with user.start(f"{WAIT}; until {changed}; do sleep 0.1; done; cat .env") as command:
        command.expect("ready")
        user.shell(f"printf 'PORT=2\\nTOKEN=abc\\n' >next; {save}")
        assert command.finish().stdout == "ready\nPORT=2\nTOKEN=keystile-placeholder\n"


def test_naming_a_file_opens_it_unless_it_holds_the_gateways_secret(user, key):
    user.write("app/.env", "TOKEN=abc\n")
    assert user.run("echo X=1 >>.env; cat .env", "--write=.env").stdout == "TOKEN=abc\nX=1\n"
    user.write("app/.env", f"TOKEN={key}\n")
    assert "one of the policy's secrets" in user.run("true", "--write=.env", status=2).stderr


def test_a_hard_link_to_a_secret_file_is_hidden(user, key):
    user.policy({}, {"file": str(user.write("key", key))})
    os.link(user.home / "key", user.app / "notes")
    user.run(SEARCH)


@pytest.mark.parametrize("source", ['sleep 3; printf %s "$(cat key)"', "exit 1"])
def test_a_value_that_a_slow_or_failing_source_holds_never_gets_in(user, source):
    value = user.env["WANTED"] = "plain words only"
    user.write("outside/key", value)
    user.write("app/.env", f"NOTE={value}\n")
    policy = user.policy({}, {"command": ["sh", "-c", source]}, name="outside/keystile.yaml")

    assert "--env WANTED" in user.run("true", "--policy", policy, "--env=WANTED", status=2).stderr
    assert user.run("cat .env", "--policy", policy).stdout == "NOTE=keystile-placeholder\n"


def test_no_link_and_no_disarming_uncovers_a_secret(user):
    other = new_key()
    user.write("app/.env", f"TOKEN={other}\n")
    user.write("app/config/variables", f"TOKEN={other}\n")
    (user.app / ".env.local").symlink_to("config/variables")
    user.write("app/.git/config.disarmed", f"[remote 'x']\nurl = https://{other}@a.test/x\n")
    user.write("app/.mcp.json.disarmed", f'{{"TOKEN": "{other}"}}')
    user.write("app/.claude.0123abcd.disarmed/settings.json", f'{{"TOKEN": "{other}"}}')

    user.run("ln -s .env .a.pem; ln -s config/variables .b.pem; ! rm .env.local")
    user.run(f"{SEARCH} && ! echo >>.env")


def test_a_file_that_a_secrets_command_writes_at_the_start_is_covered(user, key):
    source = f"echo API_KEY={key} >{user.app}/.env; echo {key}"
    policy = user.policy({}, {"command": ["sh", "-c", source]}, name="outside/keystile.yaml")
    user.env["EDITOR"] = "vi"

    done = user.run("cat .env", "--policy", policy, "--env", "EDITOR")

    assert done.stdout == "API_KEY=keystile-placeholder\n"
    assert key in (user.app / ".env").read_text()
