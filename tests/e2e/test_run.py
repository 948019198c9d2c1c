"""`keystile run` under bubblewrap, as a user without root."""

import json
import re
import shutil
import socket
from pathlib import Path

from harness.git import git_backend
from harness.keys import assert_no_key, new_key
from harness.origin import Response
from harness.process import Process, run, wait_for
from harness.registries import INDEX, WHEEL, pages, wheel
from harness.user import PYTHON, SYSTEM_PATH, UID, WAIT


def test_curl_git_and_pip_work_with_a_key_that_they_never_hold(user, api, start_origin, key):
    seed = user.root / "repositories/app"
    seed.mkdir(parents=True)
    (seed / "README").write_text("from git\n")
    author = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for args in (["init"], ["add", "README"], [*author, "commit", "-m", "Start"]):
        run("git", *args, home=seed)
    link = f'<a href="/packages/{WHEEL}">{WHEEL}</a>'.encode()
    index = {
        "/simple/greeting/": Response(link, headers={"Content-Type": "text/html"}),
        f"/packages/{WHEEL}": Response(wheel()),
    }
    services = {"api": api.service}
    for name, app in {"git": git_backend(seed.parent), "pypi": pages(index)}.items():
        origin = start_origin([f"{name}.corp.test"], app, [f"Bearer {key}"])
        service = {"hosts": [f"{name}.corp.test"], "upstream": origin.upstream}
        services[name] = service | {"inject": "bearer", "allow": ["GET|POST /**"]}
    user.policy(services)
    # pip as `pip install --user` leaves it.
    package = re.search(r" from (\S+)", run("pip", "--version", home=seed))[1]
    site = run(PYTHON, "-c", "import site; print(site.USER_SITE)", home=user.home).strip()
    shutil.copytree(package, Path(site, "pip"))
    user.write(".local/bin/pip", f'#!/bin/sh\nexec {PYTHON} -m pip "$@"\n', 0o755)
    user.env["PATH"] = f"{user.home}/.local/bin:{SYSTEM_PATH}"

    done = user.run(f"""set -e
        id -u
        curl -fsS -H "Authorization: Bearer $API_KEY" https://api.corp.test/v1/x >response
        git clone -q https://git.corp.test/app/.git clone && cat clone/README
        pip -q install --disable-pip-version-check --index-url {INDEX} --target lib greeting
        {PYTHON} lib/greeting.py""")

    assert done.stdout == f"{UID}\nfrom git\nhello from a wheel\n"
    response = (user.app / "response").read_text()
    assert json.loads(response)["ok"]
    assert_no_key(response)
    assert "0 refused" in done.stderr


def test_servers_of_the_host_are_out_of_reach_and_the_commands_own_are_not(user, stack):
    tcp = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    (user.app / "deep").mkdir()
    (user.home / "shared").mkdir()
    paths = [user.app / "deep/s", user.home / "shared/s", user.home / "s", user.root / "s"]
    names = [*map(str, paths), f"\0{user.root}"]
    for name in names:
        server = stack.enter_context(socket.socket(socket.AF_UNIX))
        server.bind(name)
        server.listen()
    for path in paths:
        path.chmod(0o777)
    code = f"""
import socket
def reaches(family, address):
    return socket.socket(family).connect_ex(address) == 0
print(reaches(socket.AF_INET, {tcp.getsockname()}), *(reaches(socket.AF_UNIX, n) for n in {names}))
"""
    assert user.python(code, "--no-isolation").split() == ["True"] * 6
    assert user.python(code, "--read", user.home / "shared").split() == ["False"] * 6

    own = """
import http.server, threading, urllib.request
server = http.server.HTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler)
threading.Thread(target=server.serve_forever, daemon=True).start()
print(urllib.request.urlopen(f"http://localhost:{server.server_port}/").status)
"""
    assert user.python(own) == "200\n"


def test_a_search_of_environment_proc_and_files_finds_no_secret(user, api, key):
    user.policy({"api": api.service}, {"file": "keys/api"})
    for name in ["app/keys/api", ".netrc", "other/.env"]:
        user.write(name, key)
    user.write("app/control", "PRIVATE KEY")
    user.env |= {"UNRELATED_TOKEN": new_key(), "WANTED": "passed on"}
    search = """
        env; cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline
        curl -fsS https://api.corp.test/v1/x
        grep -rs -D skip -e "r3alk""3y" -e "PRIVATE KEY" "$HOME" /tmp /run/keystile/ca-* /var /etc
        echo; echo processes $(cat /proc/[0-9]*/comm); echo descriptors $(ls /proc/self/fd)"""
    leaking = ["bash", "-c", 'exec "$@" 7<../.netrc 77</', "bash"]

    seen = user.run(search, "--state-dir=state", "--env=WANTED", before=leaking).stdout

    assert "WANTED=passed on\n" in seen and "API_KEY=keystile-placeholder\n" in seen
    assert '"ok": true' in seen
    assert "control:PRIVATE KEY" in seen and "BEGIN PRIVATE KEY" not in seen
    assert re.search("\nprocesses (.*)", seen)[1].split().count("keystile") == 1
    assert "descriptors 0 1 2 3\n" in seen


def test_only_the_working_folder_and_what_is_granted_can_be_used(user):
    for name in ["notes", "docs/page", "out/old"]:
        user.write(name, "text")
    possible = ["touch new", "cat ../docs/page", "touch ../out/new", "touch ~/cache /tmp/x"]
    impossible = ["cat ../notes", "touch ../docs/new", "touch /usr/x", "touch /x", "ls /var/lib"]
    flags = ["--read", "../docs", "--write", "../out"]

    assert user.succeeding(possible + impossible, *flags) == possible

    assert (user.app / "new").exists() and (user.home / "out/new").exists()
    assert not (user.home / "cache").exists()


def test_tools_under_home_work_without_the_credentials_beside_them(user, key):
    def program(name, script):
        return user.write(name, f"#!/bin/sh\n{script}\n", 0o755)

    program(".cargo/bin/cargo", "exec ~/.rustup/toolchains/stable/bin/cargo")
    program(".rustup/toolchains/stable/bin/cargo", "echo cargo")
    program(".pyenv/shims/snake", "exec ~/.pyenv/libexec/pyenv")
    program(".pyenv/libexec/pyenv", "echo pyenv")
    program(".nvm/versions/node/v1/bin/nodelike", "cat ~/.nvm/versions/node/v1/lib/name")
    user.write(".nvm/versions/node/v1/lib/name", "nvm\n")
    tool = program(".local/share/pipx/venvs/tool/bin/tool", 'cat "$(dirname "$(realpath "$0")")"/../lib/name')
    user.write(".local/share/pipx/venvs/tool/lib/name", "pipx\n")
    (user.home / ".local/bin").mkdir()
    (user.home / ".local/bin/tool").symlink_to(tool)
    beside = [".cargo/credentials.toml", ".npmrc", ".nvm/versions/node/v1/etc/npmrc"]
    for name in [*beside, ".local/share/keyrings/login", ".local/bin/.env"]:
        user.write(name, key)
    folders = [".cargo/bin", ".pyenv/shims", ".nvm/versions/node/v1/bin", ".local/bin", ""]
    user.env["PATH"] = ":".join([*(str(user.home / name) for name in folders), SYSTEM_PATH])

    done = user.run("cargo; snake; nodelike; tool; ! grep -rs -D skip 'r3alk''3y' ~")

    assert done.stdout.split() == ["cargo", "pyenv", "nvm", "pipx"]


def test_home_and_the_root_are_no_working_folders(user, key):
    user.write(".ssh/id_ed25519", key)
    flags = ["--policy", user.app / "keystile.yaml"]
    assert "--write ." in user.run("true", *flags, cwd=user.home, status=2).stderr
    assert "project's folder" in user.run("true", *flags, "--write=/", cwd="/", status=2).stderr

    user.run("touch made && ! cat .ssh/id_ed25519", *flags, "--write=.", cwd=user.home)
    assert (user.home / "made").exists()


def test_the_gateways_files_cannot_be_changed_inside_the_working_folder(user, api, key):
    policy = user.policy({"api": api.service}, {"file": "../../key"}, "app/a/b/policy.yaml")
    user.write("app/key", key)
    (user.app / "logs").mkdir()
    (user.app / "links").mkdir()
    (user.app / "links/current").symlink_to("../a/b")
    before = policy.read_text()
    files = ["a/b/policy.yaml", "keystile.yaml", "certs/ca.pem", "logs/audit", "key"]
    changes = ["echo >>{}", "rm {}", "mv {} moved", "touch new; mv new {}", "ln {} second"]
    impossible = [change.format(name) for name in files for change in changes]
    impossible += [f"mv {name} moved" for name in ["a", "a/b", "certs", "logs", "state", "links"]]
    impossible += ["ln -sfn /tmp links/current", "cat key", "cat state/ca-key.pem"]
    impossible += ["touch state/x", "unshare --user true"]
    possible = ["cat a/b/policy.yaml", "touch a/b/other"]
    flags = ["--policy=links/current/policy.yaml", "--audit-log=logs/audit", "--state-dir=state"]

    assert user.succeeding(possible + impossible, *flags) == possible
    assert policy.read_text() == before


def test_a_rotated_secret_is_used_and_stays_hidden(user, api, key):
    user.policy({"api": api.service}, {"file": "config/key"})
    user.write("app/config/key", new_key())
    user.write("app/config/settings", "settings\n")
    call = "until curl -fs -o /dev/null https://api.corp.test/v1/x; do sleep 0.2; done"
    with user.start(f"{WAIT}; {call}; cat config/*") as command:
        command.expect("ready")
        user.write("app/config/next", key).rename(user.app / "config/key")
        assert command.finish().stdout == "ready\nsettings\n"


def test_the_run_ends_when_a_secret_file_is_replaced_from_outside(user, key):
    user.policy({}, {"file": "key"})
    user.write("app/key", key)
    with user.start(WAIT) as command:
        command.expect("ready")
        user.write("next", key).rename(user.app / "key")
        wait_for(lambda: command.status, "the end")
        assert command.status == 2
        assert "key was replaced from outside" in command.stderr


def test_the_run_ends_when_a_reload_names_a_secret_that_is_not_hidden(user):
    user.write("app/key", "text")
    with user.start(WAIT) as command:
        command.expect("ready")
        user.policy({}, {"file": "key"})
        wait_for(lambda: command.status, "the end")
        assert command.status == 2
        assert "only a new run can protect" in command.stderr


def test_runs_share_a_state_folder_and_each_has_its_own_log(user, api, stack):
    user.policy({"api": api.service})
    script = f"{WAIT}; curl -fsS https://api.corp.test/v1/x"
    argv = user.argv(user.binary, "run", "--", "sh", "-c", script)
    commands = [stack.enter_context(Process(argv, user.home, user.env)) for _ in range(3)]
    for command in commands:
        command.expect("ready")
    for command in commands:
        command.finish()
    logs = (user.home / ".local/state/keystile/runs").glob("*.jsonl")
    records = [json.loads(line) for log in logs for line in log.read_text().splitlines()]
    assert len({r["sandbox_id"] for r in records if r["event"] == "request"}) == 3


def test_a_secrets_command_must_be_out_of_the_sandboxs_reach(user):
    secret = {"command": ["echo", "made-by-a-command"]}
    user.policy({}, secret)
    assert "`command` secret" in user.run("true", status=2).stderr

    outside = user.policy({}, secret, name="elsewhere/keystile.yaml")
    user.run("true", "--policy", outside)

    user.env["PATH"] = f"{user.app}/.venv/bin:{SYSTEM_PATH}"
    assert ".venv/bin" in user.run("true", "--policy", outside, status=2).stderr


def test_write_makes_an_absent_folder_and_a_device_needs_its_own_flag(user):
    user.run("touch ~/.cache/agent/file", "--write", user.home / ".cache/agent")
    assert (user.home / ".cache/agent/file").exists()
    assert "needs --device" in user.run("true", "--write=/dev/zero", status=2).stderr
    assert "not a device" in user.run("true", "--device=.", status=2).stderr

    usual = ["console", "full", "null", "ptmx", "random", "tty", "urandom", "zero"]
    devices = [path for path in Path("/dev").iterdir() if path.is_char_device()]
    device = min(path for path in devices if not path.is_symlink() and path.name not in usual)
    is_usable = f"test -c {device} && grep ' {device} ' /proc/self/mountinfo | grep -qv '^[^-]*nodev'"
    user.run(is_usable, status=1)
    user.run(is_usable, "--device", device)


def test_a_socket_that_the_host_makes_later_is_out_of_reach_too(user, stack):
    (user.home / "shared").mkdir()
    path = user.home / "shared/s"
    reach = f"{PYTHON} -c \"import socket; socket.socket(1).connect('{path}')\""
    script = f"{WAIT}; while test -S {path}; do sleep 0.1; done; ! {reach}"
    with user.start(script, "--read", path.parent) as command:
        command.expect("ready")
        server = stack.enter_context(socket.create_server(str(path), family=socket.AF_UNIX))
        path.chmod(0o777)
        command.finish()
    user.run(reach, "--write", path)
    server.accept()[0].close()


def test_a_link_that_an_earlier_command_left_on_path_shows_nothing(user):
    user.write("private/notes", "text")
    user.write("app/.venv/pyvenv.cfg", "")
    user.run("ln -s ../../private .venv/bin")
    user.env["PATH"] = f"{user.app}/.venv/bin:{SYSTEM_PATH}"
    user.policy({}, name="elsewhere/keystile.yaml")
    user.run("! cat ~/private/notes", cwd=user.home / "elsewhere")
