"""A real MCP server on standard input and output, with a tool that needs the network."""

import urllib.request

from mcp.server.mcpserver import MCPServer
from mcp.types import ToolAnnotations

server = MCPServer("pages")


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def fetch(url: str) -> str:
    with urllib.request.urlopen(url) as page:
        return str(page.read(), "utf-8")


server.run()
