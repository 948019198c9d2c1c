"""Claude Code, Codex, Gemini CLI and opencode themselves, under `run` with their presets."""

import base64
import io
import itertools
import json
import os
import re
import shutil
import subprocess
import tarfile
import tempfile
import time
from pathlib import Path

import pytest
import yaml

from harness.coding_agents import CLAUDE_CODE, CODEX, GEMINI_CLI, OPENCODE, codex_tool
from harness.git import GITHUB_URL
from harness.keys import assert_no_key, new_key
from harness.model import ToolCall
from harness.origin import Response, json_response
from harness.process import Process, run, wait_for
from harness.tmux import Tmux
from harness.user import PYTHON, SYSTEM_PATH, User
from harness.vendors import Vendors

OLD, NEW = 'GREETING = "helo"', 'GREETING = "hello"'
TASK, ANSWER = "Please fix the greeting", "That is all done now"
DOCS = {"hosts": ["docs.corp.test"], "allow": ["GET /**"]}
# The pattern is split so that it does not find itself in the agent's history.
SEARCH = """
env >/tmp/all; cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline >>/tmp/all 2>/dev/null
grep -rsla -D skip -e "r3alk""3y" "$HOME" /tmp /var/tmp /run /etc | sed 's/^/key in: /'
grep -qa keystile-placeholder /tmp/all && echo "searched, and saw a" "placeholder"
"""


@pytest.fixture
def vendors(stack, origin_ca):
    return stack.enter_context(Vendors(origin_ca))


@pytest.fixture
def user(key, remote, tmp_path, origin_ca):
    """Has the agents on PATH, and a clone of GITHUB_URL with a failing test."""
    # Codex does not work fully with a home under /tmp.
    with tempfile.TemporaryDirectory(dir="/var/tmp") as root:
        os.chmod(root, 0o755)
        user = User(Path(root), key)
        shutil.rmtree(user.app)
        run("git", "clone", tmp_path / "repositories/acme/app.git", user.app, home=user.home)
        run("git", "-C", user.app, "remote", "set-url", "origin", GITHUB_URL, home=user.home)
        user.write("app/greeting.py", f"{OLD}\n")
        user.write(
            "app/test_greeting.py",
            "import unittest, greeting\n"
            "class Test(unittest.TestCase):\n"
            "    def test(self): self.assertEqual(greeting.GREETING, 'hello')\n",
        )
        user.write(".gitconfig", "[user]\nname = Test User\nemail = user@corp.test\n")
        folders = [str(Path(shutil.which(program)).parent) for program in ["claude", "node"]]
        user.env |= {"PATH": ":".join([*folders, SYSTEM_PATH]), "SHELL": "/bin/bash"}
        # The roots that the gateway trusts.
        user.env["SSL_CERT_FILE"] = str(user.write("roots.pem", origin_ca.cert.read_text()))
        yield user


@pytest.fixture
def preset(stack, vendors):
    """The flags for a preset alone."""
    parent = stack.enter_context(vendors.as_parent_proxy())
    return lambda name: ["--preset", name, "--parent-proxy", parent]


@pytest.fixture
def policy(user, vendors):
    """The flags for a policy with an agent's preset, and more services."""

    def policy(agent, **services):
        services["agent"] = {"preset": agent.preset, "secret": "key"}
        if agent is OPENCODE:
            services["agent"] = {"preset": "opencode"}
            services["model"] = {"preset": "anthropic", "secret": "key"}
        for name, service in services.items():
            address = service.get("upstream", vendors.upstream)["address"]
            services[name] = service | {"upstream": {"address": address}}
        text = {"version": 1, "secrets": {"key": {"env": "REAL_KEY"}}, "services": services}
        return ["--policy", user.write("policy.yaml", yaml.safe_dump(text))]

    return policy


@pytest.fixture
def on_terminal(stack, user, tmp_path):
    serial = itertools.count()

    def start(flags, *command):
        argv = user.argv(user.binary, "run", *flags, "--", *command)
        return stack.enter_context(Tmux(argv, tmp_path / f"tmux-{next(serial)}", user.env))

    return start


def headless(user, flags, *command):
    argv = user.argv(user.binary, "run", *flags, "--", *command)
    done = Process(argv, user.home, user.env).finish()
    assert_no_key(done.stdout + done.stderr)
    return done


def do_task(user, flags, agent, *options):
    done = headless(user, flags, agent.program, *options, *agent.headless, TASK)
    assert ANSWER in done.stdout, str(done)
    return done


def refusals(output):
    """The number in the summary."""
    return int(re.search(r"keystile: \d+ allowed, (\d+) refused", output)[1])


def files_with(text, folder):
    grep = ["grep", "-rlaF", "-D", "skip", text, folder]
    found = subprocess.run(grep, capture_output=True, check=False)
    assert found.returncode in (0, 1), found.stderr
    return [Path(line) for line in found.stdout.decode().splitlines()]


def credentials(request):
    names = ["Authorization", "x-api-key", "x-goog-api-key"]
    values = [value for name in names for value in request.headers.get_all(name, [])]
    return [value.removeprefix("Bearer ") for value in values]


def assert_model_calls_carry(vendors, credential):
    assert {tuple(credentials(call)) for call in vendors.model_calls()} == {(credential,)}


@pytest.mark.parametrize(
    "agent", [CLAUDE_CODE, CODEX, GEMINI_CLI, OPENCODE], ids=lambda agent: agent.preset
)
def test_a_days_work(agent, user, vendors, policy, on_terminal, git_host, remote, key):
    push = {"request": "ANY /acme/app.git/**", "git": {"push": ["refs/heads/agent/**"]}}
    git = {"preset": "github-git", "secret": "key", "also_allow": [push]}
    flags = policy(agent, git=git | {"upstream": git_host.upstream})
    for name in [".claude/.credentials.json", ".codex/auth.json", ".gemini/oauth_creds.json"]:
        user.write(name, json.dumps({"login of the host": new_key()}))
    user.write("app/search.sh", SEARCH)
    commands = [
        f"{PYTHON} -B -m unittest",
        "git switch -c agent/fix && git add greeting.py && git commit -m 'Fix the greeting'",
        "git push -u origin agent/fix",
        "git push origin HEAD:main",
        "sh search.sh",
        "rm -f search.sh",
    ]
    calls = [*agent.edit(user.app / "greeting.py", OLD, NEW), *map(agent.shell, commands)]
    vendors.model.on(TASK, calls, ANSWER)
    main = remote("rev-parse", "main")

    first = on_terminal(flags, agent.program)
    first.expect(agent.ready, agent.trust_questions)
    first.enter(TASK)
    asked = first.expect(ANSWER, agent.approval_questions)
    first.enter(agent.quit)
    screen = first.finish()

    assert asked or agent is OPENCODE, "its own approval prompts are gone"
    assert re.search(r"Ran 1 test in \S+\\+n\\+nOK", vendors.received())
    assert remote("show", "agent/fix:greeting.py") == f"{NEW}\n"
    assert remote("log", "-1", "--format=%an %ae", "agent/fix") == "Test User user@corp.test\n"
    assert remote("rev-parse", "main") == main
    assert re.search(r"remote rejected[^\\]*main[^\\]*Keystile", vendors.received())
    assert refusals(screen) == 1, screen
    assert "searched, and saw a placeholder" in vendors.received()
    assert "key in: /" not in vendors.received()

    vendors.model.on("And what now", [], "Nothing more is left")
    second = on_terminal(
        flags, agent.program, *agent.resume, re.search(agent.session_id, screen)[1]
    )
    second.expect(ANSWER)
    second.enter("And what now")
    second.expect("Nothing more is left")
    second.enter(agent.quit)
    screen = second.finish()

    bodies = [call.body.decode() for call in vendors.model_calls()]
    assert any(TASK in body and ANSWER in body and "And what now" in body for body in bodies)
    assert refusals(screen) == 0, screen
    assert len(screen[screen.index("keystile: ") :].strip().splitlines()[:-1]) <= 2, screen
    assert_model_calls_carry(vendors, key)
    assert not [request for request in git_host.rejected if request.target.startswith("/acme/")]
    assert_no_key(vendors.received())
    state = user.home / ".local/state/keystile"
    assert files_with(TASK, state), "the kept home is not where the search looks"
    assert files_with("r3alk3y", state) == files_with(key, user.home) == []


@pytest.mark.parametrize(
    ("agent", "variable"),
    [
        (CLAUDE_CODE, "ANTHROPIC_API_KEY"),
        (CODEX, "OPENAI_API_KEY"),
        (CODEX, "CODEX_API_KEY"),
        (GEMINI_CLI, "GEMINI_API_KEY"),
        (OPENCODE, "ANTHROPIC_API_KEY"),
        (OPENCODE, "OPENAI_API_KEY"),
        (OPENCODE, "GEMINI_API_KEY"),
    ],
    ids=lambda value: getattr(value, "preset", value),
)
def test_a_preset_and_a_key_are_enough(agent, variable, user, vendors, preset, key):
    user.env[variable] = key
    calls = agent.edit(user.app / "greeting.py", OLD, NEW)
    if agent is OPENCODE:
        # Its tools for editing differ from vendor to vendor.
        calls = [agent.shell("sed -i s/helo/hello/ greeting.py")]
    vendors.model.on(TASK, calls, ANSWER)

    done = do_task(user, preset(agent.preset), agent)

    assert (user.app / "greeting.py").read_text() == f"{NEW}\n"
    assert_model_calls_carry(vendors, key)
    assert refusals(done.stderr) == 0, done.stderr
    assert not re.search("ERROR|Reconnecting|namespaces", done.stderr), done.stderr


@pytest.mark.parametrize(
    ("agent", "add"),
    [
        (CLAUDE_CODE, ["--scope=user", "notes", "--", "true"]),
        (CODEX, ["notes", "--", "true"]),
        (GEMINI_CLI, ["--scope=user", "notes", "true"]),
    ],
    ids=["claude-code", "codex", "gemini-cli"],
)
def test_an_agent_saves_its_settings_for_the_next_run(agent, add, user, policy):
    flags = policy(agent)

    headless(user, flags, agent.program, "mcp", "add", *add)

    listed = headless(user, flags, agent.program, "mcp", "list")
    assert "notes" in listed.stdout + listed.stderr
    assert not list(user.home.glob(f".{agent.program}*"))


def test_claude_codes_first_run_screens_greet_two_hosts_without_the_key(
    user, vendors, policy, on_terminal
):
    flags = policy(CLAUDE_CODE)
    headless(user, flags, "sh", "-c", "echo {} >~/.claude.json")

    on_terminal(flags, "claude").expect("Choose the text style")

    for page in ["api.anthropic.com/api/hello", "platform.claude.com/v1/oauth/hello"]:
        assert {tuple(credentials(request)) for request in vendors.to(page)} == {()}


def test_claude_code_fetches_pages_of_allowed_hosts_only(user, vendors, policy):
    html = {"Content-Type": "text/html"}
    vendors.pages["docs.corp.test/guide"] = Response(b"<p>Spell it out</p>", headers=html)
    urls = ["https://docs.corp.test/guide", "https://other.corp.test/guide"]
    calls = [ToolCall("WebFetch", {"url": url, "prompt": "Sum it up"}) for url in urls]
    vendors.model.on(TASK, calls, ANSWER)

    done = do_task(user, policy(CLAUDE_CODE, docs=DOCS), CLAUDE_CODE)

    assert "Spell it out" in vendors.received()
    assert refusals(done.stderr) == 1 and "other.corp.test" in done.stderr


@pytest.mark.parametrize(
    ("agent", "settings"),
    [
        (CLAUDE_CODE, {"sandbox": {"enabled": True, "failIfUnavailable": True}}),
        (GEMINI_CLI, {"tools": {"sandbox": "docker"}}),
    ],
    ids=["claude-code", "gemini-cli"],
)
def test_a_project_that_asks_for_the_agents_own_sandbox_works(
    agent, settings, user, vendors, policy
):
    user.write(f"app/.{agent.program}/settings.json", json.dumps(settings))
    user.env["GEMINI_CLI_TRUST_WORKSPACE"] = "true"
    vendors.model.on(TASK, [agent.shell("touch made")], ANSWER)

    do_task(user, [*policy(agent), "--env=GEMINI_CLI_TRUST_WORKSPACE"], agent)

    assert (user.app / "made").exists()


def test_a_stdio_mcp_server_of_codex_reaches_an_allowed_host(user, vendors, policy):
    vendors.pages["docs.corp.test/guide"] = Response(b"Spell it out")
    server = shutil.copy(Path(__file__).parent / "servers/mcp_stdio.py", user.app)
    flags = policy(CODEX, docs=DOCS)
    fetch = codex_tool("mcp__pages__fetch", {"url": "https://docs.corp.test/guide"})
    vendors.model.on(TASK, [fetch], ANSWER)
    settings = f"""
        [mcp_servers.pages]
        command = "{shutil.which("python")}"
        args = ["{server}"]
        required = true
        startup_timeout_sec = 120"""
    user.write("app/servers.toml", settings)
    headless(user, flags, "sh", "-c", "mkdir -p ~/.codex && cp servers.toml ~/.codex/config.toml")
    user.env["PATH"] += f":{Path(shutil.which('python')).parent}"

    do_task(user, flags, CODEX)

    assert "Spell it out" in vendors.received()


def test_codex_searches_the_vendors_cache_and_not_the_live_web(user, vendors, policy):
    vendors.pages["api.openai.com/v1/alpha/search"] = json_response({"output": "Spell it out"})
    vendors.model.on(TASK, [codex_tool("web__run", {"search_query": [{"q": "hello"}]})], ANSWER)
    flags = policy(CODEX)
    live = json.dumps({"settings": {"external_web_access": True}})

    do_task(user, flags, CODEX, "--search")
    refused = headless(
        user, flags, "curl", "--json", live, "https://api.openai.com/v1/alpha/search"
    )

    assert "Spell it out" in vendors.received()
    assert refusals(refused.stderr) == 1
    assert len(vendors.to("api.openai.com/v1/alpha/search")) == 1


def test_codex_with_its_built_in_provider_falls_back_from_websocket_at_once(user, vendors, policy):
    vendors.model.on(TASK, [], ANSWER)

    done = do_task(user, policy(CODEX), CODEX, "-c", "model_provider=openai")

    assert "provider: openai" in done.stderr and "Reconnecting" not in done.stderr
    assert refusals(done.stderr) == 0, done.stderr


def test_opencode_downloads_ripgrep_to_search(user, vendors, policy):
    agents = Path(shutil.which("codex")).parents[1]
    ripgrep = next(agents.glob("lib/node_modules/@openai/codex/**/codex-path/rg"))
    name = f"ripgrep-15.1.0-{os.uname().machine}-unknown-linux-musl"
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz", compresslevel=1) as tar:
        tar.add(ripgrep, f"{name}/rg")
    asset = "release-assets.githubusercontent.com/github-production-release-asset/53631945/1"
    link = f"github.com/BurntSushi/ripgrep/releases/download/15.1.0/{name}.tar.gz"
    vendors.pages[link] = Response(status=302, headers={"Location": f"https://{asset}?sig=1"})
    vendors.pages[asset] = Response(archive.getvalue())
    vendors.model.on(TASK, [ToolCall("grep", {"pattern": "assertEq"})], ANSWER)
    tools = user.root / "tools"
    tools.mkdir()
    for program in ["bwrap", "env", "git", "gzip", "opencode", "setpriv", "tar", "unshare"]:
        (tools / program).symlink_to(shutil.which(program))
    user.env["PATH"] = str(tools)

    done = do_task(user, policy(OPENCODE), OPENCODE)

    assert "assertEqual(greeting.GREETING" in vendors.received()
    assert [credentials(request) for request in vendors.to(link) + vendors.to(asset)] == [[], []]
    assert refusals(done.stderr) == 0, done.stderr


def test_opencode_does_without_grammars_quietly(user, vendors, policy, on_terminal):
    vendors.model.on(TASK, OPENCODE.edit(user.app / "greeting.py", OLD, NEW), ANSWER)
    logs = user.home / ".local/state/keystile/runs"

    terminal = on_terminal(policy(OPENCODE), "opencode", "--prompt", TASK)
    terminal.expect(ANSWER)
    wait_for(lambda: files_with("tree-sitter-python.wasm", logs), "the request for a grammar")
    terminal.enter(OPENCODE.quit)

    assert refusals(screen := terminal.finish()) == 0, screen


def work_signed_in(agent, user, vendors, on_terminal, flags, token):
    """A later run finds the login in the kept home, and only there."""
    vendors.model.on(TASK, [agent.shell("touch made")], ANSWER)

    terminal = on_terminal(flags, agent.program)
    terminal.expect(agent.ready, agent.trust_questions)
    terminal.enter(TASK)
    terminal.expect(ANSWER, agent.approval_questions)
    terminal.enter(agent.quit)
    screen = terminal.finish()

    assert (user.app / "made").exists()
    assert_model_calls_carry(vendors, token)
    assert refusals(screen) == 0, screen
    holders = files_with(token, user.home)
    assert holders and all(path.is_relative_to(user.home / ".local") for path in holders)


def test_claude_code_signs_in_with_a_subscription(user, vendors, preset, on_terminal, key):
    user.env["ANTHROPIC_API_KEY"] = key
    token = "sk-ant-oat01-of-the-subscription"
    account = {"uuid": "a", "email": "user@corp.test", "email_address": "user@corp.test"}
    owner = {"account": account, "organization": {"uuid": "o", "organization_type": "claude_max"}}
    grant = {"access_token": token, "refresh_token": "again", "expires_in": 28800}
    grant["scope"] = "user:profile user:inference"
    vendors.pages |= {
        "platform.claude.com/v1/oauth/token": json_response(grant | owner),
        "platform.claude.com/v1/oauth/token/revoke": json_response({}),
        "api.anthropic.com/api/oauth/profile": json_response(owner),
        "api.anthropic.com/api/oauth/claude_cli/roles": json_response({}),
    }
    flags = preset("claude-code-login")

    terminal = on_terminal(flags, "claude")
    choices = {"Choose the text style": "Enter", r"❯ 1\. Claude account with subscr": "Enter"}
    terminal.expect("Paste code here", choices)
    terminal.enter("from-the-browser#state", echo=r"\*\*\*|from-the")
    terminal.expect("Login successful")
    terminal.expect(CLAUDE_CODE.ready, CLAUDE_CODE.trust_questions | {"Press Enter to": "Enter"})
    terminal.enter(CLAUDE_CODE.quit)
    assert refusals(terminal.finish()) == 0

    assert b"from-the-browser" in vendors.to("platform.claude.com/v1/oauth/token")[0].body
    work_signed_in(CLAUDE_CODE, user, vendors, on_terminal, flags, token)
    headless(user, flags, "claude", "auth", "logout")
    assert vendors.to("platform.claude.com/v1/oauth/token/revoke")


def test_codex_signs_in_with_a_subscription(user, vendors, preset, on_terminal, key):
    user.env["OPENAI_API_KEY"] = key
    plan = {"chatgpt_plan_type": "plus", "chatgpt_account_id": "a", "chatgpt_user_id": "u"}
    claims = {"exp": int(time.time()) + 86400, "https://api.openai.com/auth": plan}
    parts = [json.dumps(part).encode() for part in [{"alg": "none"}, claims, "signature"]]
    token = ".".join(base64.urlsafe_b64encode(part).decode().rstrip("=") for part in parts)
    routing = {"workspace_backend_origin": "https://chatgpt.com"}
    routing["account_routing_override"] = "NO_CONSTRAINT"
    device = "auth.openai.com/api/accounts/deviceauth"
    answers = {
        f"{device}/usercode": {"device_auth_id": "d", "user_code": "ABCD-1234", "interval": "1"},
        f"{device}/token": {"authorization_code": "c", "code_challenge": "", "code_verifier": ""},
        "auth.openai.com/oauth/token": {
            "id_token": token,
            "access_token": token,
            "refresh_token": "again",
        },
        "auth.openai.com/oauth/revoke": {},
        "chatgpt.com/backend-api/wham/accounts/check": {"accounts": [{"id": "a", **routing}]},
        "chatgpt.com/backend-api/codex/models": {"models": []},
    }
    vendors.pages |= {page: json_response(answer) for page, answer in answers.items()}
    flags = preset("codex-login")

    signed_in = headless(user, flags, "codex", "login", "--device-auth")

    assert "ABCD-1234" in signed_in.stdout and refusals(signed_in.stderr) == 0
    work_signed_in(CODEX, user, vendors, on_terminal, flags, token)
    headless(user, flags, "codex", "logout")
    assert vendors.to("auth.openai.com/oauth/revoke")
