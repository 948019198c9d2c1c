"""The time that `diff` takes."""

import json

from harness.command import execute
from harness.testbed import Testbed
from report.results import Row, alone

SAME, WIDENS = 0, 1


def large_policies(testbed: Testbed) -> list[Row]:
    def seconds(old: list[str], new: list[str], status: int, excuse: str | None = None) -> float:
        for name, rules in (("old.yaml", old), ("new.yaml", new)):
            policy = {"services": {"api": {"hosts": "api.example.com", "allow": rules}}}
            (testbed.folder / name).write_text(json.dumps(policy))
        command = [testbed.settings.binary, "diff", "old.yaml", "new.yaml"]
        return execute(command, testbed.folder, status, excuse).seconds

    usual = [f"GET|POST /v1/team{n % 40}/*/thing{n}/**" for n in range(1000)]
    changes = [
        ([*usual, "DELETE /v1/**"], WIDENS),
        (usual[::-1], SAME),
        ([rule.replace("GET|POST", "ANY") for rule in usual], WIDENS),
    ]
    tangled = [f"GET /**/a{n}/**/b{n}/**" for n in range(1000)]
    runs = range(testbed.settings.runs)
    slowest = [max(seconds(usual, *change) for change in changes) for _ in runs]
    hard = [seconds(tangled, tangled[::-1], SAME, excuse="gave up") for _ in runs]
    return [
        alone("`diff` of 1,000 rules, s", slowest, at_most=2),
        alone("`diff` of 1,000 rules that are built to be too hard, s", hard, at_most=2),
    ]
