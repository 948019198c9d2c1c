"""The gateway's memory while it proves and forwards a large push."""

import shutil
from dataclasses import replace

from harness import HOST, LOOPBACK, MIB
from harness.git import commit_random_files, git
from harness.peers import KEYSTILE
from harness.testbed import Testbed
from report.results import Row, alone


def fast_forward(testbed: Testbed) -> list[Row]:
    """First with the whole proof in the pack, then with one that needs the origin too."""
    size, work = testbed.settings.scaled(500), testbed.folder / "push"
    work.mkdir()
    git(work, "init", "--initial-branch=main")
    for message in ("First", "Second"):
        git(work, "commit", "--allow-empty", "--message", message)
    commit_random_files(work, size)

    def peak(target: str) -> float:
        """The origin has all but the last commit, and the pushed branch is at `target`."""
        bare = testbed.origins.repositories / "push.git"
        git(work, "init", "--bare", bare)
        git(work, "push", bare, "main~:refs/heads/main", f"{target}:refs/heads/target")
        job = testbed.job(testbed.origins.git)
        rule = {"request": "ANY /**", "git": {"push": ["refs/heads/*"]}}
        policy = job.usual_policy() | {"services": {"git": job.service(HOST, [rule])}}
        with testbed.start(KEYSTILE, replace(job, policy=policy)) as proxy:
            route = proxy.route
            way = ["-c", f"http.proxy={LOOPBACK}:{route.port}", "-c", f"http.sslCAInfo={route.ca}"]
            git(work, *way, "push", f"https://{route.authority}/push.git", "main:target")
            git(bare, "cat-file", "-e", "target:file0")
            shutil.rmtree(bare)
            return proxy.server.peak_resident() / MIB

    title = f"Peak resident memory in a fast-forward of {size} MiB"
    rows = [
        alone(f"{title}, MiB", [peak("main~")], at_most=64),
        alone(f"{title} that needs the origin for its proof, MiB", [peak("main~2")], at_most=64),
    ]
    shutil.rmtree(work)
    return rows
