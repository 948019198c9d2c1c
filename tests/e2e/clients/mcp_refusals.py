"""Prints the error code and message that the official SDK gives for some requests. Argument: MODE."""

import asyncio
import json
import sys
from typing import Any

from mcp import Client, MCPError
from mcp.types import Request, Result


async def main(mode: str) -> None:
    requests: dict[str, dict[str, Any]] = {
        "vendor/erase": {},
        "tasks/list": {},
        "prompts/get": {"name": "private"},
        "resources/read": {"uri": "file:///a/../b"},
    }
    errors = {}
    async with Client("https://mcp.corp.test/mcp", mode=mode) as client:
        for method, params in requests.items():
            request = Request[dict[str, Any], str](method=method, params=params)
            try:
                await client.session.send_request(request, Result)
            except MCPError as error:
                errors[method] = [error.code, error.message]
        # The session has outlasted them.
        await client.list_tools()
    print(json.dumps(errors))


asyncio.run(main(*sys.argv[1:]))
