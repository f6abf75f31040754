"""The README's chart, as SVG: one panel of bars for each headline figure."""

from collections.abc import Iterator, Mapping
from xml.sax.saxutils import escape

from benchmarks.harness import Medians
from benchmarks.workloads.gates import ALL as GATED

# workload, metric, title, whether more is better
PANELS = [
    ("slots", "gap_ms", "Hand-off gap, ms", False),
    ("drain", "jobs/s", "Drain, jobs a second", True),
    ("latency", "p50_ms", "Enqueue to start, median ms", False),
    ("enqueue", "bulk/s", "Bulk enqueue, jobs a second", True),
]
NAMES = {
    "coordinator": "coordinator",
    "pgqueuer": "PgQueuer",
    "graphile": "Graphile Worker",
    "procrastinate": "Procrastinate",
    "chancy": "Chancy",
    "dbos": "DBOS",
    "absurd": "Absurd",
}
GATED_NAME = "coordinator, limits on"
GATED_NOTE = "Limits: fair share, tenant limits, a rate, budgets"
WIDTH, HEIGHT, LABEL, BAR, ROW = 400, 240, 145, 180, 22
STYLE = """
text { font: 13px system-ui, sans-serif; fill: #1f2328 } .note { font-style: italic }
.title { font-weight: 600 } rect { fill: #afb8c1 } .ours { fill: #0969da } .page { fill: #fff }
@media (prefers-color-scheme: dark) {
  text { fill: #e6edf3 } rect { fill: #57606a } .ours { fill: #4493f8 } .page { fill: #0d1117 } }
"""


def can_draw(runs: Mapping[str, Medians]) -> bool:
    return all(workload in runs for workload, *_ in PANELS)


def draw(runs: Mapping[str, Medians]) -> str:
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {2 * WIDTH} {2 * HEIGHT}"',
        f'width="{2 * WIDTH}" role="img"><title>coordinator beside its peers</title>',
        f'<style>{STYLE}</style><rect class="page" width="100%" height="100%"/>',
    ]
    for place, (workload, metric, title, more_is_better) in enumerate(PANELS):
        row, column = divmod(place, 2)
        parts.append(f'<g transform="translate({column * WIDTH + 10} {row * HEIGHT + 22})">')
        direction = "more" if more_is_better else "less"
        parts.append(f'<text class="title">{escape(title)} ({direction} is better)</text>')
        parts += [*_bars(runs[workload], metric, more_is_better), "</g>"]
    return "\n".join([*parts, "</svg>\n"])


def _bars(medians: Medians, metric: str, more_is_better: bool) -> Iterator[str]:
    """Each product once, with the best of its settings, and the gated case under the plain one."""
    best: dict[str, float] = {}
    ranked = sorted(medians, key=lambda case: medians[case][metric], reverse=more_is_better)
    for case in ranked:
        if name := NAMES.get(case.partition(":")[0]):
            best.setdefault(name, medians[case][metric])
    bars = list(best.items())
    if GATED in medians and "coordinator" in best:
        bars.insert(list(best).index("coordinator") + 1, (GATED_NAME, medians[GATED][metric]))
        yield f'<text class="note" y="{25 + len(bars) * ROW}">{GATED_NOTE}</text>'
    for row, (name, value) in enumerate(bars):
        top, length = 12 + row * ROW, BAR * value / max(each for _, each in bars)
        kind = ' class="ours"' if name in ("coordinator", GATED_NAME) else ""
        shown = f"{value:,.0f}" if value >= 100 else f"{value:.1f}"
        yield f'<text y="{top + 13}">{name}</text>'
        yield f'<rect{kind} x="{LABEL}" y="{top}" width="{length:.1f}" height="16" rx="2"/>'
        yield f'<text x="{LABEL + length + 6:.1f}" y="{top + 13}">{shown}</text>'
