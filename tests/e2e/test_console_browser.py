"""An operator's jobs, in headless Chromium against real servers."""

import re
import shutil
from datetime import UTC, datetime, timedelta

import pytest
from playwright.sync_api import expect, sync_playwright

import tailbox
from lab.pipeline import TAILBOX
from lab.servers import wait_until
from support import fetch_column, fetch_value
from triage import FAILING_EVENTS, MARKUP, fetch_parked_aggregates, install_consumer_outbox, start_console

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="chromium is not installed")]
expect.set_options(timeout=60_000)


@pytest.fixture
def page(pipeline):
    """Signed in. Any script error, dialog or request to another origin fails the test."""
    login_url, incidents = start_console(pipeline), []
    origin = login_url.partition("/?")[0]
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=CHROMIUM) as browser:
        tab = browser.new_page(base_url=origin)
        tab.set_default_timeout(60_000)
        tab.on("pageerror", lambda error: incidents.append(error))
        tab.on("dialog", lambda dialog: incidents.append(dialog.message))
        tab.on("request", lambda request: request.url.startswith(origin) or incidents.append(request.url))
        tab.goto(login_url)
        yield tab
    assert incidents == []


def emit_and_consume(pipeline, events, **options):
    install_consumer_outbox(pipeline)
    with pipeline.outbox.transaction():
        ids = [tailbox.emit(pipeline.outbox, "order", *event, **options) for event in events]
    pipeline.relay_once()
    pipeline.run_cli("consume", "apps.orders:consumer", "--until-idle")
    return ids


def test_the_overview_marks_the_first_broken_stage_and_follows_its_repair(pipeline, page):
    emit_and_consume(pipeline, [("a", "OrderPlaced", {"n": 1})])
    expect(page.locator(".stage.broken")).to_have_attribute("data-stage", "relay")
    expect(page.locator("#problems")).to_contain_text("tailbox relay")
    pipeline.spawn(TAILBOX, "relay")
    pipeline.spawn(TAILBOX, "consume", "apps.orders:consumer")
    expect(page.get_by_role("heading", level=1)).to_have_text("Everything is healthy")
    expect(page.locator(".chart", has_text="published per second")).to_be_visible()
    page.get_by_role("link", name="Consumers").click()
    expect(page.locator("#consumer-orders")).to_contain_text("OrderPaid")
    expect(page.locator("#consumer-orders")).to_contain_text(f"{pipeline.get_topic_name()}/0")


def test_failures_are_inspected_retried_and_discarded(pipeline, page):
    emit_and_consume(pipeline, FAILING_EVENTS)
    page.get_by_role("link", name="Failures").first.click()
    page.get_by_role("link", name=re.compile("no such address")).click()
    expect(page.locator("pre")).to_contain_text("ValueError: invalid literal")
    page.locator("tbody a").first.click()
    expect(page.locator("pre").last).to_contain_text(MARKUP)
    page.get_by_role("button", name="Retry").click()
    expect(page.get_by_role("status")).to_contain_text("Due now: 1 event")

    page.locator(".group", has_text="OrderPaid").get_by_role("button", name="Discard").click()
    page.get_by_role("button", name="Discard 1 event").click()
    page.get_by_role("link", name="KeyError: 'n'").click()
    page.get_by_role("checkbox", name="Select every listed event").check()
    page.get_by_role("row", name="order/a").get_by_role("checkbox").uncheck()
    page.get_by_role("button", name="Discard selected").click()
    page.get_by_role("button", name="Discard 1 event").click()
    page.get_by_role("link", name="Activity").click()
    expect(page.locator("tbody tr")).to_have_count(3)
    assert sorted(fetch_parked_aggregates(pipeline)) == [MARKUP, "a", "a"]


def test_an_event_is_followed_by_keyboard_and_its_effect_is_resolved(pipeline, page):
    events = [("17", "OrderPlaced", {"n": 1}), ("17", "OrderPaid", {"cents": 5})]
    _, paid_id = emit_and_consume(pipeline, events, metadata={"tenant": "acme"})
    with pipeline.outbox.transaction():
        tailbox.emit(
            pipeline.outbox, "order", "17", "ReminderDue", {}, deliver_at=datetime.now(UTC) + timedelta(days=1)
        )
    for text, event_count in [("tenant=acme", 2), (str(paid_id), 1), ("order/17", 3)]:
        page.keyboard.press("/")
        page.keyboard.type(text)
        with page.expect_navigation():
            page.keyboard.press("Enter")
        expect(page.locator(".timeline > li")).to_have_count(event_count)
    expect(page.locator(".timeline > li").nth(1)).to_contain_text(
        re.compile(r"offset 1.*applied.*InvoiceIssued", re.DOTALL)
    )

    wait_until(lambda: fetch_value(pipeline.sink, "SELECT due_at IS NULL FROM tailbox.effects"))
    page.get_by_role("link", name="Effects").click()
    page.get_by_role("button", name="It happened").click()
    page.get_by_role("button", name="Record as made").click()
    expect(page.get_by_role("heading", name="Every effect is confirmed")).to_be_visible()
    assert fetch_column(pipeline.sink, "SELECT state FROM tailbox.effects") == ["confirmed"]


def test_no_page_is_wider_than_a_phone(pipeline, page):
    emit_and_consume(pipeline, [*FAILING_EVENTS, ("d", "OrderPaid", {"cents": 5})])
    page.set_viewport_size({"width": 360, "height": 740})
    widths = {}
    for path in ("/", "/failures", "/failures/events", "/failures/event", "/effects", "/events?q=a", "/consumers"):
        page.goto(path)
        expect(page.locator(".card").first).to_be_attached()
        widths[path] = page.evaluate("document.documentElement.scrollWidth")
    assert widths == dict.fromkeys(widths, 360)
