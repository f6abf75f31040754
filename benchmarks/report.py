"""A workload's figures and targets, as text."""

from collections.abc import Iterator, Mapping

from benchmarks.harness import Result, Target, Workload


def figures(workload: Workload, results: Mapping[str, Result]) -> Iterator[str]:
    yield f"\n{workload.name}: {workload.description}"
    labels = {label: f"{label} {result.version}" for label, result in results.items()}
    width = max(map(len, labels.values()))
    for label, result in results.items():
        cells = []
        for metric, median in result.medians().items():
            values = [metrics[metric] for metrics in result.rounds]
            low, high = _number(min(values)), _number(max(values))
            cells.append(f"{metric} {_number(median)}" + (f" [{low}..{high}]" * (low != high)))
        yield f"  {labels[label]:{width}}  {'  '.join(cells)}"


def verdict(target: Target, value: float, rival: str | None) -> str:
    ratio = "x" if rival else ""
    subject = f"{target.case} against {rival}" if rival else target.case
    return (
        f"  {'met   ' if target.met(value) else 'MISSED'}  {target.metric}, {subject}: "
        f"{_number(value)}{ratio} ({target.bound} {target.limit:g}{ratio})"
    )


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
