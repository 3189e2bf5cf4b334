import html
import re
import socket
import threading
from contextlib import contextmanager

import psycopg
import pytest
import uvicorn
from starlette.applications import Starlette

from lab.servers import wait_until
from support import fetch_column
from tailbox.storage import outbox_queries
from tailbox_cli.console import create_app
from triage import MARKUP, create_session, fetch_parked_aggregates, park_events, start_console

PAGES = ["/", "/failures", "/failures/events", "/failures/event?aggregate=b", "/effects", "/events?q=b", "/consumers"]


class Client:
    def __init__(self, base_url):
        self.base_url, self.session = base_url, create_session()

    def get_text(self, path):
        """The page, once it has finished loading."""

        def get_loaded_text():
            response = self.session.get(self.base_url + path)
            assert response.status_code == 200
            return 'http-equiv="refresh"' not in response.text and response.text

        return wait_until(get_loaded_text)

    def post(self, path, headers=(), **fields):
        self.session.get(f"{self.base_url}/events")
        fields.setdefault("csrf_token", self.session.cookies["tailbox_csrf"])
        return self.session.post(self.base_url + path, fields, headers=dict(headers), allow_redirects=False)


@contextmanager
def mount_console(pipeline, **options):
    """In a host application, under a prefix. Without a broker setting, Kafka's parts fail at once."""
    pipeline.values |= {"TAILBOX_KAFKA_BOOTSTRAP_SERVERS": "", "TAILBOX_CONNECT_URL": ""}
    host, console = Starlette(), create_app(pipeline.settings, **options)
    host.mount("/ops", console)
    server = uvicorn.Server(uvicorn.Config(host, log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield Client(f"http://127.0.0.1:{listener.getsockname()[1]}/ops")
        finally:
            server.should_exit = True
            thread.join()
            console.state.console.health.stop()


async def authenticate_as_dana(request):
    return "dana"


@pytest.fixture
def client(pipeline):
    park_events(pipeline)
    with mount_console(pipeline, authenticate=authenticate_as_dana) as mounted:
        yield mounted


def read_hidden_fields(text):
    return {name: html.unescape(value) for name, value in re.findall(r'type="hidden" name="(\w+)" value="(.*?)"', text)}


def test_the_command_needs_its_token_and_moves_it_to_a_cookie(pipeline):
    login_url, session = start_console(pipeline, TAILBOX_KAFKA_BOOTSTRAP_SERVERS=""), create_session()
    base_url = login_url.partition("/?")[0]
    assert base_url.startswith("http://127.0.0.1:")
    assert [session.get(url).status_code for url in (base_url, f"{login_url}x")] == [401, 401]
    assert session.get(login_url).url == f"{base_url}/"
    assert session.get(f"{base_url}/failures").status_code == 200


def test_a_mounted_console_refuses_everyone_by_default(pipeline):
    with mount_console(pipeline) as client:
        assert {client.session.get(client.base_url + path).status_code for path in PAGES} == {401}
        assert client.post("/failures/retry").status_code == 401


def test_an_unknown_host_is_refused(client):
    assert client.session.get(f"{client.base_url}/", headers={"Host": "other.example"}).status_code == 400


@pytest.mark.parametrize(
    "arguments",
    [
        {"csrf_token": "wrong"},
        {"headers": {"Origin": "http://127.0.0.1:1"}},
        {"headers": {"Sec-Fetch-Site": "same-site"}},
    ],
)
def test_a_form_from_elsewhere_is_refused(pipeline, client, arguments):
    assert client.post("/failures/retry", **arguments).status_code == 403
    assert fetch_column(pipeline.sink, "SELECT action FROM tailbox.operator_actions") == []


def test_every_page_links_below_its_mount_and_shows_markup_as_text(client):
    texts = [client.get_text(path) for path in [*PAGES, f"/events?q={MARKUP}", "/activity"]]
    assert all(
        url.startswith(("/ops/", "#")) for text in texts for url in re.findall(r'(?:href|src|action)="(.*?)"', text)
    )
    assert not any(MARKUP in text for text in texts) and html.escape(MARKUP) in texts[1]


def test_read_only_shows_no_action_and_refuses_them(pipeline):
    park_events(pipeline)
    with mount_console(pipeline, authenticate=authenticate_as_dana, read_only=True) as client:
        assert not any(re.search(">(Retry|Discard)", client.get_text(path)) for path in PAGES)
        assert client.post("/failures/retry").status_code == 403


@pytest.mark.parametrize("hide_payloads", [False, True])
def test_payloads_can_be_hidden(pipeline, hide_payloads):
    park_events(pipeline)
    event_id = pipeline.emit("b", 0, secret="4111 1111")
    with mount_console(pipeline, authenticate=authenticate_as_dana, hide_payloads=hide_payloads) as client:
        texts = [client.get_text(path) for path in ("/failures/event?aggregate=b", f"/events?q={event_id}")]
    assert ["secret" in text for text in texts] == [not hide_payloads] * 2


def test_discard_asks_first_and_spares_what_is_parked_meanwhile(pipeline, client):
    question = client.post("/failures/discard", error="KeyError")
    assert "Discard 3 events?" in question.text and len(fetch_parked_aggregates(pipeline)) == 5
    park_events(pipeline, [("late", "OrderPlaced", {})])
    assert client.post("/failures/discard", **read_hidden_fields(question.text)).status_code == 303
    assert set(fetch_parked_aggregates(pipeline)) - {"a"} == {MARKUP, "late"}
    actions = pipeline.sink.execute("SELECT actor, action, row_count FROM tailbox.operator_actions").fetchall()
    assert actions == [("dana", "parked discard", 3)]


def test_discard_asks_again_if_other_events_match_by_now(pipeline, client):
    question = client.post("/failures/discard", state="stuck")
    client.post("/failures/retry", aggregate="b")
    assert "Discard 3 events?" in client.post("/failures/discard", **read_hidden_fields(question.text)).text
    assert len(fetch_parked_aggregates(pipeline)) == 5


def test_the_group_of_events_that_have_not_run_selects_no_failure(client):
    assert "Discard 1 event?" in client.post("/failures/discard", group="waiting", type="OrderPlaced").text


@pytest.mark.parametrize("fields", [{"needs_ids": "1"}, {"id": "17x"}, {"state": "lost"}, {"confirmation": "{"}])
def test_a_malformed_selection_changes_nothing(pipeline, client, fields):
    assert client.post("/failures/discard", **fields).status_code == 400
    assert len(fetch_parked_aggregates(pipeline)) == 5


def test_a_page_answers_while_its_query_waits_and_fills_in_afterwards(pipeline, client):
    with psycopg.connect(pipeline.consumer_url) as connection:
        connection.execute("LOCK tailbox.parked_events")
        assert "Waiting for the servers" in client.session.get(f"{client.base_url}/failures").text
    assert "KeyError" in client.get_text("/failures")


def test_failures_are_shown_while_other_databases_are_unavailable(pipeline):
    park_events(pipeline)
    pipeline.values |= dict.fromkeys(
        ("TAILBOX_DATABASE_URL", "TAILBOX_CONSUMER_DATABASE_URL_B"), f"{pipeline.url}_absent"
    )
    with mount_console(pipeline, authenticate=authenticate_as_dana) as client:
        failures, overview = client.get_text("/failures"), client.get_text("/")
    assert "KeyError" in failures and "TAILBOX_CONSUMER_DATABASE_URL_B" in failures
    assert "Cannot connect" in overview and "5 parked events" in overview


@pytest.mark.parametrize("limit", [1, 3, 100])
def test_a_search_in_pages_finds_what_one_query_finds(pipeline, monkeypatch, limit):
    monkeypatch.setattr(outbox_queries, "_SEARCH_PAGE_ROWS", 4)
    for first in (0, 20):
        pipeline.emit_steps(20, aggregates=3, first=first)
    search, found_ids = outbox_queries.Search(aggregate="order/1"), []
    while True:
        ids, search.before = outbox_queries.search_ids(pipeline.outbox, search, limit, deadline=0)
        found_ids += ids
        if search.before is None:
            break
    query = "SELECT id::text FROM tailbox.outbox WHERE aggregateid = '1' ORDER BY seq DESC"
    assert found_ids == fetch_column(pipeline.outbox, query)


def test_retrying_a_late_event_is_confirmed_first(pipeline, client):
    pipeline.sink.execute("UPDATE tailbox.parked_events SET is_late = true WHERE key = 'b'")
    question = client.post("/failures/retry", state="late")
    assert "Apply 1 late event out of order?" in question.text
    assert fetch_column(pipeline.sink, "SELECT action FROM tailbox.operator_actions") == []
    client.post("/failures/retry", **read_hidden_fields(question.text))
    assert not any(fetch_column(pipeline.sink, "SELECT is_late FROM tailbox.parked_events"))
