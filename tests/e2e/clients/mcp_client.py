"""Lists tools with the official SDK and makes calls. Arguments: MODE, then TOOL:OWNER for each."""

import asyncio
import json
import sys

from mcp import Client
from mcp.client.sse import sse_client


async def main(mode: str, *calls: str) -> None:
    if mode == "sse":
        client = Client(sse_client("https://mcp.corp.test/sse"), mode="legacy")
    else:
        client = Client("https://mcp.corp.test/mcp", mode=mode)
    async with client:
        tools = [tool.name for tool in (await client.list_tools()).tools]
        results = []
        for name, owner in (call.split(":") for call in calls):
            result = await client.call_tool(name, {"owner": owner})
            assert result.content[0].type == "text"
            results.append([result.is_error, result.content[0].text])
    print(json.dumps({"tools": tools, "results": results}))


asyncio.run(main(*sys.argv[1:]))
