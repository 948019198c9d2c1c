"""What was measured, and whether it meets its target."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median

NAMES = {
    "keystile": "Keystile",
    "nono": "nono",
    "nginx": "nginx",
    "haproxy": "HAProxy",
    "squid": "Squid",
    "pgbouncer": "PgBouncer",
}

Samples = dict[str, list[float]]


@dataclass(frozen=True)
class Row:
    table: str
    title: str
    # For each column, the figure of every run.
    samples: Samples
    # The value compared with the target: a ratio to the column `basis`, or else the figure itself.
    score: float | None = None
    basis: str | None = None
    at_most: float | None = None
    at_least: float | None = None
    charted: bool = False

    @property
    def missed(self) -> bool:
        if self.score is None:
            return False
        too_high = self.at_most is not None and self.score > self.at_most
        return too_high or (self.at_least is not None and self.score < self.at_least)


def beside_peers(
    title: str,
    samples: Samples,
    at_most: float | None = None,
    of: tuple[str, ...] = ("nono", "nginx", "haproxy", "squid"),
    charted: bool = True,
) -> Row:
    """Scores Keystile against the best of the peers in `of` that ran."""
    medians = {name: median(runs) for name, runs in samples.items()}
    rivals = [name for name in of if name in samples]
    # An added delay may be lost in the noise, and then a ratio means nothing.
    if not rivals or any(min(samples[name]) <= 0 for name in ["keystile", *rivals]):
        return Row("peers", title, samples, charted=charted)
    best = min(rivals, key=medians.__getitem__)
    score = median(ratios(samples["keystile"], samples[best]))
    return Row("peers", title, samples, score, best, at_most, charted=charted)


def rate_beside_peers(title: str, samples: Samples, at_least: float, of: tuple[str, ...]) -> Row:
    """The same for a figure of which more is better."""
    rivals = [name for name in of if name in samples]
    if not rivals:
        return Row("peers", title, samples)
    best = max(rivals, key=lambda name: median(samples[name]))
    score = median(ratios(samples["keystile"], samples[best]))
    return Row("peers", title, samples, score, best, at_least=at_least)


def growing(table: str, title: str, samples: Samples, at_most: float) -> Row:
    """Scores the last column against the one before it."""
    *_, basis, last = samples
    return Row(table, title, samples, median(ratios(samples[last], samples[basis])), basis, at_most)


def alone(
    title: str, runs: list[float], at_most: float | None = None, at_least: float | None = None
) -> Row:
    return Row("features", title, {"Result": runs}, median(runs), None, at_most, at_least)


def ratios(these: list[float], those: list[float]) -> list[float]:
    """Run by run, since the two figures of a run were taken under the same conditions."""
    return [this / that for this, that in zip(these, those, strict=True)]


@dataclass
class Results:
    hardware: str
    versions: dict[str, str]
    runs: int
    seconds: float
    # The fraction of the two cores that other processes used meanwhile.
    disturbance: float = 0
    rows: list[Row] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    @staticmethod
    def read(path: Path) -> "Results":
        saved = json.loads(path.read_text())
        return Results(**saved | {"rows": [Row(**row) for row in saved["rows"]]})

    def write(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), indent=2) + "\n")

    def misses(self) -> list[Row]:
        return [row for row in self.rows if row.missed]


def figure(value: float) -> str:
    """Three significant digits, one more than the noise justifies."""
    return (
        f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:.{1 if abs(value) >= 9.995 else 2}f}"
    )
