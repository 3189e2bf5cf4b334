"""The template environment, and what every view shares."""

import json
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any
from urllib.parse import urlencode

import jinja2
import msgspec
from markupsafe import Markup
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from tailbox.errors import escape_control_characters
from tailbox.settings import Settings
from tailbox_cli import formatting
from tailbox_cli.console.loading import PAGE_TIMEOUT_SECONDS, HealthSampler, Section, SectionLoader
from tailbox_cli.consumer_databases import ConsumerDatabase, open_consumer_databases

_CHART_WIDTH, _CHART_HEIGHT = 240, 48
_MAX_PAYLOAD_CHARACTERS = 100_000


def _finalize_value(value: object) -> object:
    """Bidirectional and other control characters are spelled out, as in the terminal."""
    if isinstance(value, str) and not isinstance(value, Markup):
        return escape_control_characters(value)
    return "" if value is None else value


def _format_payload(text: str) -> str:
    if len(text) > _MAX_PAYLOAD_CHARACTERS:
        return f"{text[:_MAX_PAYLOAD_CHARACTERS]}\n... and {len(text) - _MAX_PAYLOAD_CHARACTERS:,} more characters"
    with suppress(ValueError, RecursionError):
        json.loads(text, parse_int=str, parse_float=str)
        return msgspec.json.format(text)  # keeps the spelling of numbers
    return text


def _format_chart_points(values: Sequence[float]) -> str:
    values = values if len(values) > 1 else [*values, *values]
    peak, step = max(values) or 1, _CHART_WIDTH / (len(values) - 1)
    heights = ((1 - max(0, value) / peak) * (_CHART_HEIGHT - 6) + 4 for value in values)
    return " ".join(f"{index * step:.1f},{height:.1f}" for index, height in enumerate(heights))


def _format_age(moment: datetime) -> str:
    seconds = time.time() - moment.timestamp()
    return (
        f"{formatting.format_duration(seconds)} ago" if seconds >= 0 else f"in {formatting.format_duration(-seconds)}"
    )


_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader("tailbox_cli.console"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    finalize=_finalize_value,
    trim_blocks=True,
    lstrip_blocks=True,
)
_ENVIRONMENT.filters |= {
    "age": _format_age,
    "bytes": formatting.format_bytes,
    "chart_points": _format_chart_points,
    "counted": formatting.format_count,
    "duration": formatting.format_duration,
    "first_line": formatting.get_first_line,
    "number": "{:,}".format,
    "payload": _format_payload,
    "utc": lambda moment: moment.astimezone(UTC).isoformat(" ", "milliseconds").removesuffix("+00:00") + " UTC",
}


class Console:
    """The state of one application, as `request.app.state.console`."""

    def __init__(self, settings: Settings, *, read_only: bool, hide_payloads: bool) -> None:
        self.settings = settings
        self.read_only = read_only
        self.hide_payloads = hide_payloads
        self.health = HealthSampler(settings)
        self.loader = SectionLoader()


class Page:
    """One request: loads its sections within a common deadline, and renders them."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.console: Console = request.app.state.console
        self.deadline = time.monotonic() + PAGE_TIMEOUT_SECONDS

    def build_url(self, path: str, parameters: Mapping[str, Any] = frozendict(), **more: Any) -> str:
        query = urlencode({name: value for name, value in {**parameters, **more}.items() if value}, doseq=True)
        root_path: str = self.request.scope.get("root_path", "")
        return root_path + path + (f"?{query}" if query else "")

    def load[T](self, name: str, operation: Callable[[Callable[[str], None]], T]) -> Section[T]:
        key = (name, self.request.url.path, self.request.url.query)
        return self.console.loader.load(key, operation, self.deadline)

    def load_from_consumers[T](self, name: str, operation: Callable[[list[ConsumerDatabase]], T]) -> Section[T]:
        def run(on_error: Callable[[str], None]) -> T:
            with open_consumer_databases(self.console.settings, on_error) as databases:
                return operation(databases)

        return self.load(name, run)

    def render(self, template: str, status_code: int = 200, **context: Any) -> Response:
        is_signed_in = bool(getattr(self.request.state, "user", None))
        if is_signed_in:
            self.console.health.keep_running()
        shared = {
            "request": self.request,
            "url": self.build_url,
            "console": self.console,
            "is_signed_in": is_signed_in,
            "report": self.console.health.report if is_signed_in else None,
            "is_loading": any(isinstance(value, Section) and value.is_loading for value in context.values()),
        }
        return HTMLResponse(_ENVIRONMENT.get_template(template).render(shared | context), status_code)

    def redirect_after_change(self, path: str, action: str, count: int) -> Response:
        self.console.loader.discard_results()
        return RedirectResponse(self.build_url(path, done=action, count=str(count)), 303)
