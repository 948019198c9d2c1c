"""Under `run`, package managers find the user's mirrors, and none of the user's logins."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from harness import registries, tools
from harness.registries import GO_MODULE, MAVEN_PARENT, pages, pom

LOGIN = "hunter2-of-the-user"
NPM = "https://npm.corp.test"
PRESETS = {"npm": "npm", "pypi": "pypi", "crates": "crates", "go": "go"}


def with_login(name, path=""):
    return f"https://me:{LOGIN}@{name}.corp.test{path}"


@dataclass
class Case:
    programs: str
    script: str
    output: str
    files: dict[str, str] = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)


def javascript(programs, command, files={}, env={}):
    project = {"app/package.json": '{"name": "app"}'}
    script = f"{command} >&2 && node -e \"require('@acme/greeting')\""
    return Case(f"{programs} node", script, "hello from npm", project | files, env)


def python(program, command, files={}, env={}):
    script = f"{command} install --target lib greeting >&2 && python lib/greeting.py"
    return Case(f"pip {program}", script, "hello from a wheel", files, env)


def go(files={}, env={}):
    script = f"go mod download {GO_MODULE}@latest && cat ~/go/pkg/mod/{GO_MODULE}@*/hello.txt"
    return Case("go", script, "hello from a module", files, env)


def maven(settings):
    project = pom(f"<parent>{MAVEN_PARENT}</parent><artifactId>app</artifactId>")
    servers = f"<servers><server><id>corp</id><password>{LOGIN}</password></server></servers>"
    files = {
        "app/pom.xml": project,
        ".m2/settings.xml": f"<settings>{servers}{settings}</settings>",
    }
    script = "mvn -B -C validate >&2 && cd ~/.m2/repository/acme/greeting/1 && ls *.pom"
    return Case("mvn", script, "greeting-1.pom", files)


TOKEN = f"//npm.corp.test/:_authToken={LOGIN}\n"
NPMRC = {".npmrc": f"registry={NPM}/\n{TOKEN}"}
SCOPED = f"@acme:registry={NPM}/\n{TOKEN}"
PYPI = with_login("pypi", "/simple")
MAVEN = "<id>corp</id><url>https://maven.corp.test/maven2</url>"

CASES = {
    "npm": javascript("npm", "npm install @acme/greeting", NPMRC),
    "npm-scope": javascript("npm", "npm install @acme/greeting", {".npmrc": SCOPED}),
    "npm-variable": javascript(
        "npm", "npm install @acme/greeting", env={"npm_config_registry": with_login("npm")}
    ),
    "pnpm": javascript("pnpm", "pnpm add @acme/greeting", NPMRC),
    "pnpm-own": javascript("pnpm", "pnpm add @acme/greeting", {".config/pnpm/auth.ini": SCOPED}),
    "yarn-1": javascript("yarn-1", "yarn add @acme/greeting", {".yarnrc": f'registry "{NPM}"\n'}),
    "yarn": javascript(
        "yarn",
        "yarn add @acme/greeting",
        {
            ".yarnrc.yml": f"npmScopes: {{acme: {{npmRegistryServer: '{NPM}'}}}}\n"
            f"npmAuthToken: {LOGIN}\n",
            "app/.yarnrc.yml": "nodeLinker: node-modules\n",
        },
    ),
    "bun": javascript(
        "bun",
        "bun add @acme/greeting",
        {".bunfig.toml": f"[install]\nregistry = {{url = '{NPM}', token = '{LOGIN}'}}\n"},
    ),
    "deno": javascript("deno", "deno add npm:@acme/greeting", NPMRC),
    "pip": python("pip", "pip", {".config/pip/pip.conf": f"[global]\nindex-url = {PYPI}\n"}),
    "pip-variable": python("pip", "pip", env={"PIP_INDEX_URL": PYPI}),
    "uv": python(
        "uv", "uv pip", {".config/uv/uv.toml": f"[[index]]\nurl = '{PYPI}'\ndefault = true\n"}
    ),
    "cargo": Case(
        "cargo",
        "cargo run --quiet",
        "hello from a crate",
        {
            ".cargo/config.toml": "[source.crates-io]\nreplace-with = 'corp'\n[registries.corp]\n"
            f"index = 'sparse+https://crates.corp.test/index/'\ntoken = '{LOGIN}'\n",
            "app/Cargo.toml": "[package]\nname = 'app'\n[dependencies]\ngreeting = '1'\n",
            "app/src/main.rs": 'fn main() { println!("{}", greeting::TEXT) }',
        },
    ),
    "go": go({".config/go/env": f"GOPROXY={with_login('go')},direct\nGONOSUMDB=corp.test\n"}),
    "go-variable": go(env={"GOPROXY": with_login("go"), "GOSUMDB": "off"}),
    "maven": maven(f"<mirrors><mirror>{MAVEN}<mirrorOf>*</mirrorOf></mirror></mirrors>"),
    "maven-profile": maven(
        f"<profiles><profile><id>p</id><repositories><repository>{MAVEN}</repository></repositories>"
        "</profile></profiles><activeProfiles><activeProfile>p</activeProfile></activeProfiles>"
    ),
    "conda": Case(
        "micromamba",
        "micromamba create --yes --prefix ./env greeting >&2 && cat env/hello.txt",
        "hello from conda",
        {".condarc": f"channel_alias: {with_login('conda')}\nchannels: [acme]\n"},
    ),
}


@pytest.fixture
def mirror(user, start_origin, key):
    """One origin for every registry, and a policy that lists them all."""
    content = registries.npm(NPM) | registries.pypi() | registries.go() | registries.maven()
    content |= registries.crates("https://crates.corp.test") | registries.conda()
    hosts = {name: f"{name}.corp.test" for name in [*PRESETS, "maven", "conda"]}
    origin = start_origin(list(hosts.values()), pages(content), [f"Bearer {key}"])
    services = {}
    for name, host in hosts.items():
        rules = {"preset": PRESETS[name]} if name in PRESETS else {"allow": ["GET|HEAD /**"]}
        services[name] = rules | {"hosts": [host], "inject": "bearer", "upstream": origin.upstream}
    user.policy(services)
    return origin


@pytest.mark.parametrize("name", CASES)
def test_package_installs_from_the_users_mirror(name, user, mirror):
    case = CASES[name]
    tools.install(user, *case.programs.split())
    user.env |= case.env
    for path, text in case.files.items():
        user.write(path, text)

    done = user.run(f"env >env.txt; grep -rh '' ~/.[a-z]* >home.txt; {case.script}")

    assert done.stdout == f"{case.output}\n"
    assert mirror.seen and mirror.rejected == []
    for seen in ["env.txt", "home.txt"]:
        assert LOGIN not in (user.app / seen).read_text(errors="replace")


def test_a_projects_settings_win_and_programs_save_theirs(user, mirror):
    tools.install(user, "pip", "npm", "go")
    originals = {
        user.write(".npmrc", NPMRC[".npmrc"]),
        user.write(".config/pip/pip.conf", f"[global]\nindex-url = {PYPI}\n"),
        user.write(".config/go/env", "GOPROXY=https://go.corp.test\n"),
    }
    before = {path: path.read_text() for path in originals}
    user.write("app/own/package.json", "{}")
    user.write("app/own/.npmrc", "registry=https://own.corp.test/\n")

    done = user.run("""set -e
        (cd own && npm config get registry)
        npm config set fund false && npm config get fund && npm config get registry
        pip -q config set global.timeout 7 && pip config list | grep -E '^global.(index|timeout)'
        go env -w GOFLAGS=-mod=mod && go env GOFLAGS GOPROXY""")

    assert done.stdout.split() == [
        *["https://own.corp.test/", "false", f"{NPM}/"],
        *["global.index-url='https://pypi.corp.test/simple'", "global.timeout='7'"],
        *["-mod=mod", "https://go.corp.test"],
    ]
    assert before == {path: path.read_text() for path in originals}


def test_a_url_with_a_token_or_an_unlisted_host_stays_outside(user, mirror, key):
    token = "Zk3pQ9vLm2XwB7aT"
    scopes = {"a": f"{NPM}/{token}/", "b": f"{NPM}/?k={token}", "c": f"{NPM}/{key}/"}
    scopes |= {"d": "https://other.corp.test/", "e": f"{NPM}/e/"}
    user.write(".npmrc", "".join(f"@{name}:registry={url}\n" for name, url in scopes.items()))

    done = user.run("cat ~/.npmrc")

    assert done.stdout == f"@e:registry={NPM}/e/\n"
    assert done.stderr.count(".npmrc: a mirror's URL may hold a token") == 1
    assert token not in done.stderr


def test_a_kept_home_follows_the_users_mirror_until_a_program_saves_the_file(user, mirror):
    def inside(path, script=":"):
        user.write(".npmrc", f"registry={NPM}/{path}\n")
        return user.run(f"{script}; cat ~/.npmrc", "--keep-home", "work").stdout

    assert inside("old") == f"registry={NPM}/old\n"
    saved = inside("new", "echo fund=false >>~/.npmrc")
    assert saved == f"registry={NPM}/new\nfund=false\n"
    assert inside("newer") == saved


VARIABLES = {"TEAM": "tulip", "DEPLOY_TOKEN": "orchid"}
IN_HOST, IN_PATH = "https://${TEAM}.pkg.test/", "https://x.pkg.test/${TEAM}/"
PLAIN = "@plain:registry=https://x.pkg.test/\n"
WITH_VARIABLES = f"@host:registry={IN_HOST}\n@path:registry={IN_PATH}\n{PLAIN}"


@pytest.fixture
def settings(user):
    """Runs a sandbox that may reach *.pkg.test, and has it print its settings."""
    user.env |= VARIABLES

    def inside(*flags, script="cat ~/.npmrc", run="{}"):
        services = "{pkg: {hosts: ['*.pkg.test'], allow: ['GET /**']}}"
        policy = user.write("policy.yaml", f"version: 1\nservices: {services}\nrun: {run}\n")
        return user.run(f"{script}; true", "--policy", policy, *flags)

    return inside


def test_variables_are_filled_in_only_where_the_tool_does_so(user, settings):
    user.write(".npmrc", WITH_VARIABLES + "@token:registry=https://${DEPLOY_TOKEN}.pkg.test/\n")
    user.write(".yarnrc.yml", "npmRegistryServer: https://x.pkg.test/${TEAM:-other}/\n")
    mirror = "<mirror><id>m</id><url>https://x.pkg.test/${env.TEAM}/</url></mirror>"
    user.write(".m2/settings.xml", f"<settings><mirrors>{mirror}</mirrors></settings>")
    user.write(".condarc", f"channel_alias: {IN_PATH}\n")
    registries = f"a.index = 'sparse+{IN_HOST}'\nb.index = 'sparse+{IN_PATH}'\n"
    user.write(".cargo/config.toml", f"[registries]\n{registries}")
    user.write(".config/pip/pip.conf", f"[global]\nfind-links = {IN_HOST} {IN_PATH}\n")
    user.write(".config/uv/uv.toml", f"index-url = '{IN_PATH}'\n")
    user.write(".config/go/env", f"GOPROXY={IN_HOST},{IN_PATH}\n")
    user.env["PIP_INDEX_URL"] = IN_PATH

    filled = WITH_VARIABLES.replace("${TEAM}", "tulip")
    assert sorted(settings().stdout.split()) == sorted(filled.split())
    found = settings(script="env | grep tulip; cd; grep -rl tulip .[a-z]*").stdout.split()
    assert sorted(found) == [".condarc", ".m2/settings.xml", ".npmrc", ".yarnrc.yml"]


@pytest.mark.parametrize("location", ["app/npmrc", "app/.npmrc", "cloned/npmrc"])
def test_a_moved_file_gets_no_variable(user, settings, location):
    user.env["NPM_CONFIG_USERCONFIG"] = str(user.write(location, WITH_VARIABLES))
    assert settings().stdout == PLAIN


def test_a_writable_file_gets_no_variable(user, settings):
    (user.home / ".npmrc").symlink_to(user.write("dotfiles/npmrc", WITH_VARIABLES))
    assert "tulip" in settings().stdout
    assert settings("--write=../dotfiles").stdout == PLAIN
    assert settings(run=f"{{write: ['{user.home}/dotfiles']}}").stdout == PLAIN
    (user.home / ".npmrc").unlink()
    (user.home / ".npmrc").symlink_to(user.write("app/npmrc", WITH_VARIABLES))
    assert settings().stdout == PLAIN


@pytest.mark.parametrize("named", ["app/link/npmrc", "hop/npmrc"])
def test_a_link_in_a_writable_folder_is_not_followed(user, settings, named):
    user.write("private/npmrc", PLAIN)
    (user.app / "link").symlink_to("../private")
    (user.home / "hop").symlink_to("app/link/")
    user.env["NPM_CONFIG_USERCONFIG"] = str(user.home / named)
    done = settings()
    assert done.stdout == "" and "a link on the way to it" in done.stderr


@pytest.mark.parametrize("when", ["at the start", "after a reload"])
def test_npm_gets_the_systems_roots_only_for_a_tunnel(when, user, start_origin):
    origin = start_origin(["npm.corp.test"], pages(registries.npm(NPM)), ["Bearer own"])
    roots = user.write("roots.pem", Path(origin.upstream["ca_file"]).read_text())
    user.env["SSL_CERT_FILE"] = str(roots)
    tools.install(user, "npm", "node")
    upstream = {"address": origin.upstream["address"]}
    tunnel = {"npm": {"hosts": ["npm.corp.test"], "tunnel": True, "upstream": upstream}}

    def policy(services):
        return user.write("policy.yaml", json.dumps({"version": 1, "services": services}))

    script = f"""
        echo "has $(grep -c BEGIN $NPM_CONFIG_CAFILE)"; ! (echo >>$NPM_CONFIG_CAFILE) || exit
        until curl -s -o /dev/null {NPM} -w '%{{http_code}}' | grep -q 401; do sleep 0.1; done
        npm view --registry {NPM} --//npm.corp.test/:_authToken=own @acme/greeting version
    """
    is_late = when == "after a reload"
    with user.start(script, "--policy", policy({} if is_late else tunnel)) as command:
        command.expect("has ")
        if is_late:
            assert command.stdout == "has 1\n"
            policy(tunnel)
        assert command.finish().stdout.splitlines()[1:] == ["1.0.0"]
