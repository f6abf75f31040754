"""Templates, and how values are shown in them. Whatever a template prints is escaped."""

import json
import zlib
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Annotated, Any
from urllib.parse import urlencode

from fastapi import Depends
from fastapi.responses import HTMLResponse
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from coordinator.durations import duration
from coordinator.money import describe_cost, describe_price
from coordinator.service.auth import InstallationOperator
from coordinator.work_names import work_name, work_notes

HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self';"
    " img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none';"
    " frame-ancestors 'none'",
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}

_JSON_SHOWN = 20_000


def link(page: str, **query: Any) -> str:
    given = urlencode({name: value for name, value in query.items() if value is not None})
    return f"#/{page}?{given}" if given else f"#/{page}"


def number(value: float | Decimal | None) -> str:
    """A Decimal, such as money, is exact. A float keeps two decimals or three digits.

    That rounds down, so that a part never looks like the whole.
    """
    if value is None:
        return ""
    if isinstance(value, float):
        value = Decimal(f"{value:.12g}")
        step = Decimal(10) ** min(value.adjusted() - 2, -2)
        value = int(value / step) * step
    return f"{Decimal(value).normalize():,f}"


def _exact(value: Any) -> str:
    """Of an amount in JSON."""
    return number(Decimal(str(value))) if type(value) in (int, float) else str(value)


def _span(value: timedelta | float | None) -> str:
    return "" if value is None else duration(value)


def _size(count: int | None) -> str:
    if count is None:
        return ""
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    return f"{number(count / 1024**power)} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def _moment(value: datetime | None) -> str:
    """The script puts it in the reader's time zone."""
    if value is None:
        return ""
    return Markup(f'<time datetime="{value.isoformat()}">{value:%Y-%m-%d %H:%M:%S %Z}</time>')


def _pretty(value: Any) -> str:
    text = json.dumps(value, indent=2, ensure_ascii=False)
    if len(text) <= _JSON_SHOWN:
        return text
    half = _JSON_SHOWN // 2
    return f"{text[:half]}\n… {len(text) - _JSON_SHOWN:,} more characters …\n{text[-half:]}"


def _first_line(text: str | None) -> str:
    line = (text or "").strip().partition("\n")[0]
    return line if len(line) <= 160 else line[:159] + "…"


def colour_key(name: str, is_tenant: bool = False) -> str:
    """What colours.js remembers a colour by. A hash, so that no name stays in the browser."""
    return f"{'t' if is_tenant else 'o'}{zlib.crc32(name.encode())}"


def _percent(part: float | Decimal, whole: float | Decimal | None) -> str:
    return f"{min(max(float(part) / float(whole), 0), 1):.2%}" if whole else "0%"


_templates = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    undefined=StrictUndefined,
    finalize=lambda value: "" if value is None else value,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.globals |= {"link": link, "colour_key": colour_key}
_templates.filters |= {
    "number": number,
    "exact": _exact,
    "work_name": work_name,
    "work_notes": work_notes,
    "span": _span,
    "size": _size,
    "moment": _moment,
    "pretty": _pretty,
    "first_line": _first_line,
    "percent": _percent,
    "price": describe_price,
    "cost": describe_cost,
}


class _Page:
    """Renders a template for the operator who asked."""

    def __init__(self, principal: InstallationOperator) -> None:
        self.now = datetime.now(UTC)
        self._may_act = principal.settings.get("role") != "admin-observer"

    def __call__(self, template: str, status: int = 200, /, **values: Any) -> HTMLResponse:
        page = _templates.get_template(f"{template}.html")
        text = page.render(values, now=self.now, may_act=self._may_act)
        return HTMLResponse(text, status, HEADERS | {"X-Coordinator-Page": template})


async def _page(principal: InstallationOperator) -> _Page:
    return _Page(principal)


Page = Annotated[_Page, Depends(_page)]
