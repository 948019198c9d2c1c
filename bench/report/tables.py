"""The results as Markdown, for the terminal and for docs/performance.md."""

import re
from statistics import median

from .results import NAMES, Results, Row, figure


def render(results: Results) -> str:
    return "\n\n".join(parts(results).values())


def fill_in(page: str, results: Results) -> str:
    """Replaces what stands between `<!-- NAME -->` and `<!-- end -->`, for each part measured."""
    fresh = parts(results)

    def replace(old: re.Match[str]) -> str:
        name = old[1]
        return f"<!-- {name} -->\n\n{fresh[name]}\n\n<!-- end -->" if name in fresh else old[0]

    return re.sub(r"<!-- (\w+) -->.*?<!-- end -->", replace, page, flags=re.DOTALL)


def parts(results: Results) -> dict[str, str]:
    tables: dict[str, list[Row]] = {}
    for row in results.rows:
        tables.setdefault(row.table, []).append(row)
    return {"setting": setting(results)} | {name: table(rows) for name, rows in tables.items()}


def setting(results: Results) -> str:
    programs = ", ".join(f"{NAMES[name]} {number}" for name, number in results.versions.items())
    return (
        f"- Machine: {results.hardware}. Other work took {results.disturbance:.0%} of it.\n"
        f"- Programs: {programs}.\n"
        f"- Runs: {results.runs} of {results.seconds:g} s for each figure, which is their median."
    )


def table(rows: list[Row]) -> str:
    columns = list(dict.fromkeys(column for row in rows for column in row.samples))
    has_ratios = any(row.basis for row in rows)
    header = ["", *(NAMES.get(column, column) for column in columns), *["Ratio"] * has_ratios]
    lines = [[*header, "Target"], ["---", *["--:"] * len(columns), *["---"] * (1 + has_ratios)]]
    for row in rows:
        figures = [figure(median(row.samples[c])) if c in row.samples else "" for c in columns]
        lines.append([row.title, *figures, *[ratio(row)] * has_ratios, target(row)])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def ratio(row: Row) -> str:
    if row.basis is None:
        return ""
    return f"{row.score:.2f}" + (f" of {NAMES[row.basis]}" if row.basis in NAMES else "")


def target(row: Row) -> str:
    if row.at_most is None and row.at_least is None:
        return ""
    bound = f"≥ {row.at_least:g}" if row.at_most is None else f"≤ {row.at_most:g}"
    return f"{bound}, **missed**" if row.missed else f"{bound}, met"
