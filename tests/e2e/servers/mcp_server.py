"""A real MCP server with three tools. Arguments: PORT CERT KEY TRANSPORT; it wants $KEY."""

import os
import sys
from collections.abc import Awaitable, Callable
from typing import Any

import uvicorn
from mcp.server.mcpserver import MCPServer
from starlette.responses import PlainTextResponse

server = MCPServer("issues")


@server.tool()
def search_issues(owner: str) -> str:
    print("called search_issues", flush=True)
    return f"3 issues of {owner}"


@server.tool()
def get_issue(owner: str) -> str:
    print("called get_issue", flush=True)
    return f"an issue of {owner}"


@server.tool()
def delete_repo(owner: str) -> str:
    print("called delete_repo", flush=True)
    return "deleted"


port, cert, key, transport = sys.argv[1:]
if transport == "sse":
    app = server.sse_app(host="mcp.corp.test")
else:
    app = server.streamable_http_app(json_response=transport == "json", host="mcp.corp.test")


async def guarded(scope: dict[str, Any], *channel: Callable[..., Awaitable[Any]]) -> None:
    wanted = (b"authorization", f"Bearer {os.environ['KEY']}".encode())
    allowed = scope["type"] != "http" or wanted in scope["headers"]
    await (app if allowed else PlainTextResponse("wrong key", 401))(scope, *channel)


uvicorn.run(
    guarded,
    host="127.0.0.1",
    port=int(port),
    ssl_certfile=cert,
    ssl_keyfile=key,
    interface="asgi3",
    timeout_graceful_shutdown=1,
)
