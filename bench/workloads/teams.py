"""How soon a change to one team's file takes effect."""

import json
import time
from dataclasses import replace

from harness import Failure
from harness.peers import KEYSTILE
from harness.testbed import Testbed
from report.results import Row, alone

TEAMS, RULES = 200, 20
GIVE_UP_SECONDS = 30


def team(number: int, version: int) -> str:
    name = f"team{number}"
    rules = [f"GET /v{version}/thing{n}/**" for n in range(RULES)]
    service = {"hosts": f"{name}.corp.example", "allow": rules}
    return json.dumps({"services": {name: service}, "roles": {name: {"services": name}}})


def reload(testbed: Testbed) -> list[Row]:
    with testbed.start(KEYSTILE, replace(testbed.job(), policy={"version": 1})) as proxy:
        folder = proxy.server.folder

        def seconds_to_load(name: str, text: str) -> float:
            def reloads() -> int:
                return (folder / "output").read_text().count("policy reloaded")

            before, began = reloads(), time.perf_counter()
            (folder / name).write_text(text)
            while reloads() == before:
                if time.perf_counter() - began > GIVE_UP_SECONDS:
                    raise Failure(f"no reload:\n{(folder / 'output').read_text()[-1500:]}")
                time.sleep(0.005)
            return time.perf_counter() - began

        (folder / "teams").mkdir()
        for number in range(TEAMS):
            (folder / f"teams/team{number}.yaml").write_text(team(number, 0))
        company = {"services": {"corp": {"hosts": "*.corp.example", "allow": "GET /**"}}}
        (folder / "company.yaml").write_text(json.dumps(company))
        policy = {"include": "teams/*.yaml", "boundary": "company.yaml"}
        seconds_to_load("keystile.yaml", json.dumps(policy))
        versions = range(1, 1 + 3 * testbed.settings.runs)
        runs = [seconds_to_load("teams/team7.yaml", team(7, version)) for version in versions]
    return [
        alone(f"From saving one of {TEAMS} teams' files to its taking effect, s", runs, at_most=1)
    ]
