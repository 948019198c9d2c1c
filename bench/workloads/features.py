"""What an optional feature costs: a gateway with it against one without."""

from dataclasses import replace

from harness import GIB, MIB, pairs
from harness.peers import KEYSTILE, Job
from harness.testbed import Testbed
from report.results import Row, alone, ratios

from . import bodies


def rate_limit(testbed: Testbed) -> list[Row]:
    job = testbed.job()
    limited = having(job, limits={"requests": 10_000_000, "per": "1m"})
    sides = {"off": pairs.Side(job), "on": pairs.Side(limited)}
    cost = pairs.compare(testbed, sides, pairs.kept_alive)
    title = "CPU per request with a rate limit in the embedded store, as a ratio to none"
    return [alone(title, ratios(cost["on"], cost["off"]), at_most=1.1)]


def leak_guard(testbed: Testbed) -> list[Row]:
    load, job = bodies.upload(testbed), testbed.job(testbed.origins.live)

    def seconds_per_mib(job: Job) -> float:
        with testbed.start(KEYSTILE, job) as proxy:
            return bodies.upload_cost(testbed, proxy, load) * MIB / GIB

    guarded = having(job, leak_guard="refuse")
    runs = [(seconds_per_mib(job), seconds_per_mib(guarded)) for _ in range(testbed.settings.runs)]
    search = [1 / (on - off) for off, on in runs]
    return [
        alone("The leak guard's search of source code, MiB per CPU second", search, at_least=500),
        alone("A whole upload with the guard on, MiB per CPU second", [1 / on for _, on in runs]),
    ]


def having(job: Job, **keys: object) -> Job:
    return replace(job, policy=job.usual_policy(**keys))
