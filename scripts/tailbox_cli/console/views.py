"""The read-only views: overview, consumers, events and activity."""

import time

import msgspec
from starlette.responses import Response

from tailbox.storage.outbox_queries import SearchCursor
from tailbox_cli.console.loading import SAMPLE_INTERVAL_SECONDS, Section
from tailbox_cli.console.rendering import Page
from tailbox_cli.maintenance import consumers, timeline

_ACTIVITY_ROWS = 200


def _render_health(page: Page, template: str) -> Response:
    health = page.console.health
    report = health.wait_for_report(page.deadline)
    return page.render(
        template,
        report=report,
        is_loading=report is None,
        report_age=time.time() - health.checked_at,
        series=health.history.list_series(),
        sample_interval=SAMPLE_INTERVAL_SECONDS,
    )


def show_overview(page: Page) -> Response:
    return _render_health(page, "overview.html")


def list_consumers(page: Page) -> Response:
    return _render_health(page, "consumers.html")


def search_events(page: Page) -> Response:
    parameters, console = page.request.query_params, page.console
    text = parameters.get("q", "").strip()
    before = msgspec.convert(parameters.getlist("before") or None, SearchCursor | None, strict=False)
    result, details = Section[timeline.SearchResult](), Section[timeline.EventDetails]()
    if text:
        result = page.load(
            "events",
            lambda on_error: timeline.search_events(
                console.settings, text, before=before, with_payload=not console.hide_payloads, on_error=on_error
            ),
        )
    if result.value and (traces := result.value.traces):
        details = page.load(
            "details", lambda on_error: timeline.find_event_details(console.health.collector, traces, on_error)
        )
    return page.render("events.html", text=text, result=result, details=details)


def list_activity(page: Page) -> Response:
    actions = page.load_from_consumers("actions", lambda databases: consumers.list_actions(databases, _ACTIVITY_ROWS))
    return page.render("activity.html", actions=actions)
