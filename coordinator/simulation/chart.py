"""A study's waits as an SVG picture: a curve for several values, and bars for one."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any
from xml.etree.ElementTree import Element, SubElement, tostring

from coordinator.durations import duration
from coordinator.logs import printable
from coordinator.simulation.changes import label_of, text_of
from coordinator.simulation.figures import Figures

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 480, 300, 70, 30, 50, 40
_COLOURS = ["#1f6fb2", "#d9730d", "#2b8a5c", "#b03a7a", "#6b55b5", "#8a6d1d"]
_GREY = "#777777"
_MOST_BARS = 12


def runs_of(study: Mapping[str, Any]) -> list[tuple[str, Figures]]:
    """Each set of figures, with its name. Points are named by what tells them apart."""
    runs = [("as it was", study["was"]), ("replayed", study["replayed"])]
    varied = varied_keys(study)
    for point in study["curve"]:
        runs.append((label_of({k: point["settings"][k] for k in varied}) or "would be", point))
    return [(name, figures) for name, figures in runs if figures]


def varied_keys(study: Mapping[str, Any]) -> list[str]:
    settings = [point["settings"] for point in study["curve"]] or [{}]
    return [key for key in settings[0] if any(each[key] != settings[0][key] for each in settings)]


def draw(study: Mapping[str, Any]) -> str:
    svg = Element("svg", xmlns="http://www.w3.org/2000/svg")
    _add(svg, "rect", width="100%", height="100%", fill="white")
    legend: dict[str, str] = {}
    for place, (key, title) in enumerate([("mean_wait", "Mean"), ("p95_wait", "95th percentile")]):
        panel = _add(svg, "g", transform=f"translate({place * _WIDTH})")
        _add(panel, "text", f"{title} wait on {study['resource']}", x=_LEFT, y=25, font_size=15)
        legend = (_curves if varied_keys(study) else _bars)(panel, study, key)
    for place, (name, colour) in enumerate(legend.items()):
        _add(svg, "text", f"■ {name}", x=_LEFT, y=_HEIGHT + 20 + 18 * place, fill=colour)
    height = _HEIGHT + 20 + 18 * len(legend)
    svg.attrib |= {"viewBox": f"0 0 {2 * _WIDTH} {height}", "style": "font: 12px sans-serif"}
    return tostring(svg, encoding="unicode") + "\n"


def _curves(panel: Element, study: Mapping[str, Any], key: str) -> dict[str, str]:
    across, *others = varied_keys(study)
    lines = defaultdict(list)
    for point in study["curve"]:
        lines[label_of({name: point["settings"][name] for name in others})].append(point)
    values = [point["settings"][across] for point in next(iter(lines.values()))]
    is_scale = all(type(value) in (int, float) for value in values)
    places = values if is_scale else range(len(values))
    width = (_WIDTH - _LEFT - _RIGHT - 40) / (max(places) - min(places))
    xs = [_LEFT + 20 + (place - min(places)) * width for place in places]
    past = study["replayed"] or study["was"]  # the first has the assumptions of the curve
    scale = _axes(panel, [each[key] for each in [*study["curve"], past] if each])
    for x, value in zip(xs, values, strict=True):
        _add(panel, "text", text_of(value), x=x, y=_y(0, 0) + 16, text_anchor="middle")
    _add(panel, "text", across, x=_WIDTH / 2, y=_HEIGHT - 6, text_anchor="middle")

    legend = {}
    if past and past[key] is not None:
        y = _y(past[key], scale)
        _add(panel, "path", d=f"M{_LEFT} {y}H{_WIDTH - _RIGHT}", stroke=_GREY, stroke_dasharray=4)
        legend["replayed" if study["replayed"] else "as it was"] = _GREY
    for place, (name, points) in enumerate(lines.items()):
        legend[name or "would be"] = colour = _COLOURS[place % len(_COLOURS)]
        dots = sorted((x, p[key]) for x, p in zip(xs, points, strict=True) if p[key] is not None)
        path = " ".join(f"{x:.1f},{_y(wait, scale)}" for x, wait in dots)
        _add(panel, "polyline", points=path, fill="none", stroke=colour, stroke_width=2)
        for x, wait in dots:
            dot = _add(panel, "circle", cx=x, cy=_y(wait, scale), r=4, fill=colour)
            _add(dot, "title", duration(wait))
    for x, *above in zip(xs, *lines.values(), strict=True):
        if most := max(point["never_started"] for point in above):
            _add(panel, "text", f"{most:,} never start", x=x, y=_TOP - 4, text_anchor="middle")
    return legend


def _bars(panel: Element, study: Mapping[str, Any], key: str) -> dict[str, str]:
    runs = dict(runs_of(study))
    waits: dict[str, dict[str, float]] = defaultdict(dict)
    for name, figures in runs.items():
        waits["all"][name] = figures[key] or 0
        for group, column, prefix in (("tenants", "tenant", ""), ("sizes", "slots", "size ")):
            largest = sorted(figures[group], key=lambda row: -row["slot_seconds"])[
                : _MOST_BARS // 3
            ]
            for row in figures[group] if len(figures[group]) > 1 else ():
                if row in largest or f"{prefix}{row[column] or 'no tenant'}" in waits:
                    waits[f"{prefix}{row[column] or 'no tenant'}"][name] = row[key]
    scale = _axes(panel, [wait for each in waits.values() for wait in each.values()])
    colours = {
        name: {"as it was": _GREY, "replayed": _COLOURS[1]}.get(name, _COLOURS[0]) for name in runs
    }
    step = (_WIDTH - _LEFT - _RIGHT) / len(waits)
    width = min(step / (len(runs) + 1), 40)
    for place, (group, each) in enumerate(waits.items()):
        middle = _LEFT + step * (place + 0.5)
        _add(panel, "text", group[: int(step / 6)], x=middle, y=_y(0, 0) + 16, text_anchor="middle")
        for number, name in enumerate(runs):
            if name in each:
                x, y = middle + width * (number - len(runs) / 2), _y(each[name], scale)
                size = {"width": width, "height": round(_y(0, 0) - y, 1)}
                bar = _add(panel, "rect", x=x, y=y, fill=colours[name], **size)
                _add(bar, "title", f"{group}, {name}: {duration(each[name])}")
    asked = label_of(study["curve"][0]["settings"]) if study["curve"] else ""
    return {f"{n} with {asked}" if n == "would be" else n: colour for n, colour in colours.items()}


def _axes(panel: Element, waits: list[float | None]) -> float:
    """Draws the grid, and returns how high a second is."""
    most = max(filter(None, waits), default=1)
    units = [10.0**power for power in range(-3, 2)] + [60, 600, 3600, 86400, 864e3, 864e4, 864e5]
    steps = sorted(unit * times for unit in units for times in (1, 2, 3, 5))
    step = next((step for step in steps if step * 4 >= most), most / 4)
    scale = (_HEIGHT - _TOP - _BOTTOM) / (4 * step)
    for line in range(5):
        y = _y(line * step, scale)
        _add(panel, "path", d=f"M{_LEFT} {y}H{_WIDTH - _RIGHT}", stroke="#dddddd")
        _add(panel, "text", duration(line * step), x=_LEFT - 6, y=y + 4, text_anchor="end")
    return scale


def _y(seconds: float, scale: float) -> float:
    return round(_HEIGHT - _BOTTOM - seconds * scale, 1)


def _add(parent: Element, tag: str, text: str = "", /, **attributes: object) -> Element:
    element = SubElement(parent, tag, {k.replace("_", "-"): str(v) for k, v in attributes.items()})
    element.text = printable(text)
    return element
