"""Under `run`, browsers and other programs use the gateway and trust its CA with no setting."""

import hashlib
import json
import ssl

import pytest

from harness import tools
from harness.git import git_backend
from harness.origin import Response, json_response
from harness.process import run
from harness.sandbox import CLIENTS

URL = "https://web.corp.test/page"
PAGE = b"<body>hello <script src='/script.js'></script></body>"
FETCH = f"console.log(await (await fetch('{URL}')).text())"
# As a program that a build tool starts with a cleaned environment.
BARE = "env -i https_proxy=$https_proxy"
JAVA_PROXY = "-Dhttps.proxyHost=127.0.0.1 -Dhttps.proxyPort=${https_proxy##*:}"

# The programs to install, and a command that prints the page.
COMMANDS = {
    "wget": ("wget", f"wget -qO- {URL}"),
    "aiohttp": ("python", f"python get_aiohttp.py {URL}"),
    "bun": ("bun", f'bun -e "{FETCH}"'),
    "deno": ("deno", f'deno eval "{FETCH}"'),
    "java": ("java", f"java Get.java HttpClient {URL}"),
    "system-bundle": ("curl", f"{BARE} /usr/bin/curl -fsS --capath /none {URL}"),
    "system-folder": (
        "curl",
        f"""{BARE} /usr/bin/python3 -c "import ssl, urllib.request as web
context = ssl.create_default_context(capath='/etc/ssl/certs')
print(web.urlopen('{URL}', context=context).read().decode())" """,
    ),
    "system-java": ("java", f"{BARE} /usr/bin/java {JAVA_PROXY} Get.java HttpClient {URL}"),
}


@pytest.fixture
def serve_user(user, start_origin, key):
    def serve_user(app):
        origin = start_origin(["web.corp.test"], app, [f"Bearer {key}"])
        service = {"hosts": ["web.corp.test"], "inject": "bearer", "allow": ["GET|POST|PUT /**"]}
        user.policy({"web": service | {"upstream": origin.upstream}})
        return origin

    return serve_user


@pytest.fixture
def site(user, serve_user):
    for name in ["Get.java", "get_aiohttp.py", "browse.cjs"]:
        user.write(f"app/{name}", (CLIENTS / name).read_text())

    def app(request):
        if request.target == "/script.js":
            return Response(b"document.write('from a script')")
        return Response(PAGE, headers={"Content-Type": "text/html"})

    return serve_user(app)


@pytest.mark.parametrize("name", COMMANDS)
def test_program_gets_the_page(name, user, site):
    program, command = COMMANDS[name]
    tools.install(user, program)

    assert PAGE.decode() in user.run(command).stdout
    assert site.lines() == ["GET /page"]
    assert site.rejected == []


@pytest.mark.parametrize("flags", [[], ["--nested"]], ids=["plain", "nested"])
def test_chromium_loads_an_allowed_page(flags, user, site):
    done = user.run(
        f"chromium --headless --dump-dom {URL}; grep -rl no-sandbox /etc/chromium.d; :", *flags
    )

    assert "</script>from a script" in done.stdout
    assert ("/etc/chromium.d/" in done.stdout) == (not flags)
    assert site.rejected == []


def test_playwright_loads_an_allowed_page(user, site):
    tools.install(user, "playwright-core", "node")

    done = user.run(f"E2E_NODE_MODULES={tools.node_modules()} node browse.cjs {URL}")

    assert done.stdout == "hello from a script\n"


def test_firefox_loads_an_allowed_page(user, site):
    user.run(f"firefox-esr --headless --screenshot $PWD/page.png {URL}")

    assert {"GET /page", "GET /script.js"} <= set(site.lines())
    assert (user.app / "page.png").read_bytes().startswith(b"\x89PNG")


def test_a_kept_home_never_holds_a_retired_ca(user):
    def trusted():
        user.run("cp ~/.pki/nssdb/cert9.db .", "--keep-home", "work")
        ca = (user.home / ".local/state/keystile/ca.pem").read_text()
        return ssl.PEM_cert_to_DER_cert(ca), (user.app / "cert9.db").read_bytes()

    old, database = trusted()
    assert old in database
    user.outside(user.binary, "ca", "rotate", "--overlap", "0s")

    new, database = trusted()
    assert new in database and old not in database


def test_git_lfs_uploads_and_downloads(user, serve_user):
    bare = user.root / "repositories/app.git"
    bare.mkdir(parents=True)
    run("git", "init", "--bare", "--initial-branch=main", home=bare)
    git, objects = git_backend(bare.parent), {}

    def app(request):
        name = request.target.removeprefix("/objects/")
        if request.target.endswith("/info/lfs/objects/batch"):
            batch = json.loads(request.body)
            for entry in batch["objects"]:
                link = {"href": f"https://web.corp.test/objects/{entry['oid']}"}
                entry["actions"] = {batch["operation"]: link}
            return json_response({"objects": batch["objects"]})
        if "/info/lfs/" in request.target:
            return json_response({}, 404)
        if name == request.target:
            return git(request)
        if request.method == "PUT":
            objects[name] = request.body
            return Response()
        return Response(objects[name])

    origin = serve_user(app)
    tools.install(user, "git-lfs")

    done = user.run("""set -e; cd /tmp
        git config --global user.name test && git config --global user.email test@localhost
        git lfs install >&2
        git init -q -b main first && cd first
        git lfs track '*.bin' >&2 && echo large >model.bin && git add . && git commit -qm Start
        git push -q https://web.corp.test/app.git main >&2
        git clone -q https://web.corp.test/app.git ../second && cat ../second/model.bin""")

    assert done.stdout == "large\n"
    name = hashlib.sha256(b"large\n").hexdigest()
    assert {f"PUT /objects/{name}", f"GET /objects/{name}"} <= set(origin.lines())
    assert origin.rejected == []
