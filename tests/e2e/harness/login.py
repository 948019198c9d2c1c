"""oidc-provider with its login pages, the MCP SDK's server behind it, and a scripted browser."""

import html
import os
import re
import ssl
import urllib.error
import urllib.parse
import urllib.request
from contextlib import ExitStack
from pathlib import Path

from harness.keys import new_key
from harness.pki import Certificate, make_leaf
from harness.process import DEADLINE, Arg, Process, free_port

SERVERS = Path(__file__).parent.parent / "servers"
MCP_URL = "https://mcp.corp.test/mcp"


class McpWithLogin:
    """`service` is a policy's block for the MCP server, whose secret is `notes`."""

    def __init__(self, stack: ExitStack, folder: Path, ca: Certificate, ttl: int) -> None:
        (home := folder / "servers").mkdir()
        self.client_secret = new_key()
        env = {"CLIENT_SECRET": self.client_secret}
        leaf = make_leaf(ca, ["mcp.corp.test", "127.0.0.1"])
        port, mcp_port = str(free_port()), str(free_port())
        self.issuer = f"https://127.0.0.1:{port}"
        argv: list[Arg] = ["node", SERVERS / "oidc_login.cjs", os.environ["E2E_NODE_MODULES"]]
        argv += [port, leaf.cert, leaf.key, str(ttl)]
        self.provider = stack.enter_context(Process(argv, home, env))
        argv = ["python", SERVERS / "mcp_oauth.py", mcp_port, leaf.cert, leaf.key]
        self.server = stack.enter_context(Process([*argv, self.issuer, ca.cert], home, env))
        self.provider.expect("listening")
        self.server.expect("Uvicorn running")
        self.service = {
            "hosts": ["mcp.corp.test"],
            "secret": "notes",
            "upstream": {
                "address": f"127.0.0.1:{mcp_port}",
                "ca_file": str(ca.cert),
                "networks": ["127.0.0.1/32"],
            },
            "allow": [{"request": "GET|POST|DELETE /mcp", "mcp": {"tools": ["whoami"]}}],
        }

    def tokens(self, kind: str = "(?:access|refresh)") -> list[str]:
        """All that the provider has issued."""
        return re.findall(rf"{kind} token (\S+);", self.provider.stdout)


class Browser:
    """Follows redirects, keeps cookies and submits each page's first form."""

    def __init__(self, ca: Certificate) -> None:
        self._opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}),
            urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=ca.cert)),
            urllib.request.HTTPCookieProcessor(),
        )
        self.url = self.page = ""

    def open(self, url: str, form: dict[str, str] | None = None) -> str:
        body = None if form is None else urllib.parse.urlencode(form).encode()
        try:
            response = self._opener.open(url, body, DEADLINE)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            self.url, self.page = response.url, str(response.read().decode())
        return self.page

    def submit(self, **typed: str) -> str:
        action = re.search(r'<form[^>]* action="([^"]+)"', self.page)
        assert action, self.page
        hidden = re.findall(r'<input type="hidden" name="(\w+)" value="([^"]*)"', self.page)
        form = {name: html.unescape(value) for name, value in hidden} | typed
        return self.open(urllib.parse.urljoin(self.url, html.unescape(action[1])), form)

    def consent(self, user: str) -> str:
        """From oidc-provider's login page."""
        self.submit(login=user, password="any")
        return self.submit()

    def cancel(self) -> str:
        link = re.search(r'href="([^"]+/abort)"', self.page)
        assert link, self.page
        return self.open(urllib.parse.urljoin(self.url, link[1]))
