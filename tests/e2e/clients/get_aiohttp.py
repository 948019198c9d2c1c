"""get_aiohttp.py URL: prints the response's body."""

import asyncio
import sys

import aiohttp


async def main() -> None:
    # aiohttp reads the proxy's variables only if the program asks it to.
    async with (
        aiohttp.ClientSession(trust_env=True) as session,
        session.get(sys.argv[1]) as response,
    ):
        print(await response.text())


asyncio.run(main())
