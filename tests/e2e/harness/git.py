"""`git http-backend` as an origin's app, and helpers for git clients."""

import email
import os
import random
import subprocess
from pathlib import Path

from harness.origin import App, Request, Response
from harness.process import DEADLINE
from harness.sandbox import Sandbox

GITHUB_URL = "https://github.com/acme/app.git"
AUTHOR = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
# What the `github-git` preset needs for a push to GITHUB_URL.
PUSH_RULES = [
    {"request": "GET /acme/app.git/info/refs", "query": {"service": "git-receive-pack"}},
    "POST /acme/app.git/git-receive-pack",
]


def git_backend(root: Path) -> App:
    """Serves every repository under `root`, for fetch and for push."""

    def app(request: Request) -> Response:
        path, _, query = request.target.partition("?")
        env = {
            "PATH": os.environ["PATH"],
            "GIT_PROJECT_ROOT": str(root),
            "GIT_HTTP_EXPORT_ALL": "1",
            "REMOTE_USER": "agent",
            "REQUEST_METHOD": request.method,
            "PATH_INFO": path,
            "QUERY_STRING": query,
            "CONTENT_TYPE": request.headers.get("Content-Type", ""),
            "HTTP_CONTENT_ENCODING": request.headers.get("Content-Encoding", ""),
            "HTTP_GIT_PROTOCOL": request.headers.get("Git-Protocol", ""),
        }
        # As any CGI server does, this passes on what a failed program has written.
        output = subprocess.run(
            ["git", "http-backend"],
            input=request.body,
            stdout=subprocess.PIPE,
            env=env,
            timeout=DEADLINE,
            check=False,
        ).stdout
        head, _, body = output.partition(b"\r\n\r\n")
        headers = dict(email.message_from_bytes(head).items())
        return Response(body, int(headers.pop("Status", "200").split()[0]), headers)

    return app


def clone_and_commit(sandbox: Sandbox, size: int) -> None:
    """Clones GITHUB_URL into `app`, and commits a file of `size` random bytes."""
    sandbox.run("git", "clone", GITHUB_URL)
    (sandbox.home / "app/data").write_bytes(random.Random(1).randbytes(size))
    sandbox.run("git", "-C", "app", "add", "data")
    sandbox.run("git", "-C", "app", *AUTHOR, "commit", "-m", "Add data")
