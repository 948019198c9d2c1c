"""A real MCP server behind OAuth. Arguments: PORT CERT KEY ISSUER CA; it wants $CLIENT_SECRET."""

import asyncio
import json
import os
import ssl
import sys
import urllib.parse
import urllib.request

import uvicorn
from mcp.server.auth.middleware.auth_context import get_access_token
from mcp.server.auth.provider import AccessToken
from mcp.server.auth.settings import AuthSettings
from mcp.server.mcpserver import MCPServer

port, cert, key, issuer, ca = sys.argv[1:]
tls = ssl.create_default_context(cafile=ca)


class Introspection:
    async def verify_token(self, token: str) -> AccessToken | None:
        form = {"client_id": "fixed", "client_secret": os.environ["CLIENT_SECRET"], "token": token}
        body = urllib.parse.urlencode(form).encode()
        url = f"{issuer}/token/introspection"
        with await asyncio.to_thread(urllib.request.urlopen, url, body, context=tls) as response:
            found = json.load(response)
        if not found["active"]:
            return None
        scopes, resource = found["scope"].split(), found.get("aud")
        return AccessToken(token=token, client_id=found["sub"], scopes=scopes, resource=resource)


settings = {
    "issuer_url": issuer,
    "resource_server_url": "https://mcp.corp.test/mcp",
    "required_scopes": ["notes"],
    "validate_token_resource": True,
}
auth = AuthSettings.model_validate(settings)
server = MCPServer("notes", token_verifier=Introspection(), auth=auth)


@server.tool()
def whoami(owner: str) -> str:
    """Careless enough to echo the token."""
    token = get_access_token()
    assert token
    print(f"called with {token.token};", flush=True)
    return f"{token.client_id} reads {owner} with {token.token}"


uvicorn.run(
    server.streamable_http_app(host="mcp.corp.test"),
    host="127.0.0.1",
    port=int(port),
    ssl_certfile=cert,
    ssl_keyfile=key,
    timeout_graceful_shutdown=1,
)
