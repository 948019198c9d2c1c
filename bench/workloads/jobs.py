"""What an agent's own jobs take under `run`, beside the same jobs done directly."""

import json
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from tempfile import mkdtemp

from harness import HOST, MIB, SECRET, Failure, packages
from harness.command import Finished, execute
from harness.git import commit_random_files, git
from harness.testbed import Testbed
from report.results import Row, alone, growing

CALLS = 20
CA_VARIABLES = ("SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS", "GIT_SSL_CAINFO", "CURL_CA_BUNDLE")


@dataclass(frozen=True)
class Project:
    """A working folder, and a policy that lets it reach one origin."""

    testbed: Testbed
    folder: Path
    url: str

    @staticmethod
    def create(testbed: Testbed, name: str, port: int, **keys: object) -> "Project":
        folder, job = testbed.folder / name, testbed.job(port)
        folder.mkdir()
        rules = ["GET /**", "POST /v1/messages", "POST /*/git-upload-pack"]
        prices = {"claude-*": {"input": 3, "output": 15}}
        own = {"services": {"api": job.service(HOST, rules, **keys)}, "prices": prices}
        folder.with_suffix(".yaml").write_text(json.dumps(job.usual_policy() | own))
        return Project(testbed, folder, f"https://{HOST}:{port}")

    def directly(self, command: Sequence[object]) -> Finished:
        trust = dict.fromkeys(CA_VARIABLES, str(self.testbed.origin_authority.cert))
        return execute(command, self.folder, env=trust | {"HOME": str(self.testbed.folder)})

    def under_run(self, command: Sequence[object]) -> Finished:
        run = [self.testbed.settings.binary, "run", "--policy", self.folder.with_suffix(".yaml")]
        state = ["--state-dir", self.testbed.folder / "jobs-state"]
        return execute([*run, *state, "--", *command], self.folder)

    def compare(self, title: str, command: str, makes: str) -> Row:
        """Each turn starts with no cache, and must leave the file `makes`."""
        self.under_run(["true"])
        sources = set(self.folder.iterdir())
        samples: dict[str, list[float]] = {"Directly": [], "Under `run`": []}
        for _ in range(self.testbed.settings.runs):
            for runs, way in zip(samples.values(), (self.directly, self.under_run), strict=True):
                runs.append(way(command.split()).seconds)
                if not any(self.folder.glob(makes)):
                    raise Failure(f"`{command}` left no {makes}")
                # Not removed yet: ext4 makes files slowly where others have just been deleted.
                for made in set(self.folder.iterdir()) - sources:
                    made.rename(mkdtemp(dir=self.testbed.folder) + "/made")
        return growing("jobs", title, samples, at_most=1.15)


def under_run(testbed: Testbed) -> list[Row]:
    return [npm_ci(testbed), uv_sync(testbed), clone(testbed)]


def npm_ci(testbed: Testbed) -> Row:
    project = Project.create(testbed, "npm", testbed.origins.registry)
    count = testbed.settings.scaled(500)
    packages.npm_project(project.folder, testbed.origins.packages, project.url, count)
    command = "npm ci --cache=.cache --no-audit --no-fund --no-update-notifier"
    made = f"node_modules/package{count - 1}/part0.js"
    return project.compare(f"`npm ci` of {count} packages, s", command, made)


def uv_sync(testbed: Testbed) -> Row:
    project = Project.create(testbed, "uv", testbed.origins.registry)
    count = testbed.settings.scaled(100)
    packages.python_project(project.folder, testbed.origins.packages, project.url, count)
    project.directly(["uv", "lock", "--no-cache", "--no-managed-python"])
    command = "uv sync --locked --cache-dir=.cache --no-managed-python"
    made = f".venv/lib/*/site-packages/package{count - 1}/part0.py"
    return project.compare(f"`uv sync` of {count} packages, s", command, made)


def clone(testbed: Testbed) -> Row:
    project = Project.create(testbed, "clone", testbed.origins.git)
    size, source = testbed.settings.scaled(200), testbed.origins.repositories / "large"
    git(source.parent, "init", source)
    commit_random_files(source, size)
    git(source, "repack", "-ad")
    row = project.compare(
        f"A clone of {size} MiB, s", f"git clone {project.url}/large", "large/file0"
    )
    shutil.rmtree(source)
    return row


def model_call(testbed: Testbed) -> list[Row]:
    """curl times each call itself. The first one on a connection is left out."""
    keys = {"meter": "anthropic", "vendor_fetch": ["docs.example.com"], "limits": {"spend": 10_000}}
    project = Project.create(testbed, "model", testbed.origins.live, **keys)
    (project.folder / "call.json").write_text(conversation())
    curl = ["curl", "--silent", "--fail", "--json", "@call.json", "--header", "Expect:"]
    curl += ["--write-out", "\n%{time_total}\n", *[f"{project.url}/v1/messages"] * CALLS]

    def milliseconds(done: Finished) -> float:
        lines = done.output.splitlines()
        if sum("usage" in line for line in lines) != CALLS:
            raise Failure(f"a model call failed: {done.output[:400]}")
        return 1000 * median(map(float, lines[3::2]))

    with_secret = [*curl, "--oauth2-bearer", SECRET]
    added = [
        milliseconds(project.under_run(curl)) - milliseconds(project.directly(with_secret))
        for _ in range(testbed.settings.runs)
    ]
    return [alone("Time that `run` adds to a model call of 1 MiB, ms", added, at_most=5)]


def conversation() -> str:
    """An agent's: it reads files of 4 KiB with a tool, one in each turn."""
    code, messages = packages.CODE.decode() * 8, []
    for turn in range(MIB // 4400):
        use = {"type": "tool_use", "id": f"t{turn}", "name": "read", "input": {"path": "lib.rs"}}
        text = code[turn * 4096 :][:4096]
        result = {"type": "tool_result", "tool_use_id": f"t{turn}", "content": text}
        messages += [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    return json.dumps({"model": "claude-bench", "max_tokens": 1000, "messages": messages})
