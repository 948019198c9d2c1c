"""The operators file and the collector's headers file, as people and their editors save them."""

import hashlib
import json
import os
import urllib.request

import pytest

from harness.origin import Response
from harness.process import Process, wait_for

TOKEN = "operator-0123456789abcdef"
OPERATORS = f"# Who may approve\n- name: हिन्दी\n  rights: [approve]\n  token: {TOKEN}\n"
APPROVER: dict[str, object] = {"view": None, "approve": None, "manage": []}
HEADERS = "# The collector\nAuthorization: Bearer abc\nX-Tenant: team:a\n"

SAVED = {
    "notepad": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "padded": lambda text: text.replace("\n", "  \n \n").rstrip("\n").encode(),
}


def operator(gateway):
    headers = {"Authorization": f"Bearer {TOKEN}"}
    request = urllib.request.Request(f"http://{gateway.admin}/v1/operator", headers=headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        return json.load(response)


@pytest.mark.parametrize("form", SAVED)
def test_both_files_mean_the_same_however_saved(form, start_origin, start_gateway, tmp_path):
    collector = start_origin(["127.0.0.1"], lambda _: Response(), ["Bearer abc"])
    (tmp_path / "operators").write_bytes(SAVED[form](OPERATORS))
    (tmp_path / "headers").write_bytes(SAVED[form](HEADERS))
    flags = ["--operators", tmp_path / "operators", "--otlp-headers-file", tmp_path / "headers"]
    flags += ["--otlp-endpoint", f"https://{collector.upstream['address']}"]

    gateway = start_gateway({}, {}, [*flags, "--otlp-ca-file", collector.upstream["ca_file"]])

    assert operator(gateway) == {"name": "हिन्दी", "rights": ["approve"], "roles": APPROVER}
    headers = wait_for(lambda: collector.seen, "a batch")[0].headers
    assert (headers["Authorization"], headers["X-Tenant"]) == ("Bearer abc", "team:a")


def test_an_operator_may_be_typed_loosely(start_gateway, tmp_path):
    digest = hashlib.sha256(TOKEN.encode()).hexdigest().upper()
    entry = f"name: Noe\u0308\u00a0Lee\nrights: approve\ntoken_sha256: {digest}  -\n"
    (tmp_path / "operators").write_text(entry)

    gateway = start_gateway({}, {}, ["--operators", tmp_path / "operators"])

    assert operator(gateway) == {"name": "Noe\u0308 Lee", "rights": ["approve"], "roles": APPROVER}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (OPERATORS.replace("  rights", "\trights"), "tab"),
        (OPERATORS.replace("हिन्दी", "Ann\tLee"), "the name holds a tab"),
        (OPERATORS.replace("हिन्दी", "\u0430dmin"), "looks like `admin`"),
        (OPERATORS.replace("rights: ", "rights:\u00a0"), "line 3: this is a no-break space"),
        (OPERATORS.replace("rights", "right"), "did you mean `rights`?"),
        (OPERATORS.replace(TOKEN, f"\u201c{TOKEN}\u201d"), "curly quotes"),
        (f"```yaml\n{OPERATORS}```\n", "Markdown fence"),
    ],
)
def test_a_refused_operators_file_names_the_cause(text, cause, tmp_path):
    (tmp_path / "operators").write_text(text)
    (tmp_path / "policy").write_text("version: 1\n")
    argv = [os.environ["KEYSTILE_BIN"], "serve", "--policy=policy", "--operators=operators"]
    argv += ["--listen=127.0.0.1:0", "--admin=127.0.0.1:0"]

    done = Process(argv, tmp_path).finish(check=False)

    assert done.status == 2
    assert cause in done.stderr
    assert TOKEN not in done.stderr
