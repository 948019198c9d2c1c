"""Uses a database through psycopg and asyncpg, as an application would. Takes its URL."""

import asyncio
import sys

import asyncpg
import psycopg


def with_psycopg(url: str) -> None:
    with psycopg.connect(url, autocommit=True) as db, psycopg.connect(url) as other:
        db.execute("create temp table notes (id int, body text)")
        for number in range(7):  # The driver prepares a statement that it keeps seeing.
            db.execute("insert into notes values (%s, %s)", [number, "private-parameter"])
        with db.pipeline():
            db.cursor().executemany("insert into notes values (%s, '')", [[n] for n in range(500)])
        with db.cursor().copy("copy notes from stdin") as copy:
            copy.write_row([-1, "private-row" * 300_000])
        long = "é" * 2_000_000
        assert db.execute("select %s::text", [long]).fetchone() == (long,)
        try:
            db.execute("select 1 / 0")
        except psycopg.errors.DivisionByZero:
            print("psycopg", *db.execute("select count(*) from notes").fetchall()[0])

        db.execute("listen jobs")
        seen: list[psycopg.Notify] = []
        db.add_notify_handler(seen.append)
        other.execute("notify jobs, 'done'")
        other.commit()
        while not seen:
            db.execute("")
        assert seen[0].pid == other.info.backend_pid
        print("notified", seen[0].payload)


async def with_asyncpg(url: str) -> None:
    async with asyncpg.create_pool(url, min_size=3, max_size=3) as pool:
        sums = await asyncio.gather(*(pool.fetchval("select $1::int + 1", n) for n in range(20)))
        print("asyncpg", sum(sums))
        async with pool.acquire() as db, db.transaction():
            rows = [row async for row in db.cursor("select generate_series(1, 250)")]
            print("cursor", len(rows))
        try:
            await pool.execute("select pg_sleep(1000)", timeout=0.2)
        except TimeoutError:
            print("cancelled")


with_psycopg(sys.argv[1])
asyncio.run(with_asyncpg(sys.argv[1]))
