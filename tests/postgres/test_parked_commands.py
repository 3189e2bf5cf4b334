from datetime import UTC, datetime, timedelta

import click
import psycopg
import pytest

import tailbox
from support import fetch_column, fetch_value, get_problems, insert_applied_row, make_event
from tailbox.storage.outbox_queries import has_unpublished_outbox
from tailbox_cli.consumer_databases import open_consumer_databases
from tailbox_cli.maintenance.prune import prune
from triage import MARKUP, fetch_parked_aggregates, park_events, run_command, run_json


@pytest.fixture
def pipeline(pipeline):
    del pipeline.values["TAILBOX_TOPIC_PREFIX"]  # `deliver` uses the default
    park_events(pipeline)
    return pipeline


def test_summary_groups_by_type_class_and_line_with_failures_first(pipeline):
    groups = run_json(pipeline, "parked", "summary")
    keys = [(group["count"], group["type"], (group["error_class"] or "").rpartition(".")[2]) for group in groups]
    assert keys[0] == (2, "OrderPlaced", "KeyError") and keys[-1] == (1, "OrderPlaced", "")
    assert set(keys[1:-1]) == {(1, "OrderPaid", "KeyError"), (1, "OrderPlaced", "Reject")}
    assert "orders.py" in groups[0]["error_location"] and groups[0]["example"]["aggregate_id"] == "a"


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--error", "keyerror"], {"a", "b", "c"}),
        (["--error", "KeyError", "--type", "OrderPaid"], {"c"}),
        (["--error", "no such address"], {MARKUP}),
        (["--error", "%"], set()),
        (["--state", "behind"], {"a"}),
        (["--aggregate", "order/b"], {"b"}),
        (["--aggregate", "order/z"], set()),
    ],
)
def test_filters_select_events(pipeline, arguments, expected):
    assert {event["aggregate_id"] for event in run_json(pipeline, "parked", "list", *arguments)} == expected


@pytest.mark.parametrize(
    ("arguments", "closest"),
    [
        (["parked", "list", "--consumer", "ordres"], "orders"),
        (["parked", "summary", "--type", "OrderPlcaed"], "OrderPlaced"),
        (["parked", "retry", "--aggregate", "orders/a"], "order"),
        (["parked", "discard", "--all", "--consumer", "order"], "orders"),
        (["effects", "list", "--consumer", "Orders"], "orders"),
        (["retire", "order", "--yes"], "orders"),
    ],
)
def test_an_unknown_name_is_an_error_that_lists_the_known_ones(pipeline, arguments, closest):
    with pytest.raises(tailbox.SetupError, match=f"Did you mean {closest}\\? Known: "):
        run_command(pipeline, *arguments)


@pytest.mark.parametrize("arguments", [[], ["--consumer", "orders"], ["--error", ""], ["--all", "--aggregate", "a"]])
def test_discard_needs_an_explicit_selection(pipeline, arguments):
    assert run_command(pipeline, "parked", "discard", "--yes", *arguments).exit_code == 2
    assert len(fetch_parked_aggregates(pipeline)) == 5


def test_show_prints_the_traceback_with_its_cause(pipeline):
    screen = run_command(pipeline, "parked", "show", "--error", "Reject").stdout
    assert "Traceback" in screen and "Caused by: ValueError: invalid literal" in screen


def test_discard_spares_events_that_are_parked_while_it_asks(pipeline, monkeypatch):
    def park_more_and_agree(*_, **__):
        park_events(pipeline, [("a", "OrderPlaced", {"n": 2}), ("late", "OrderPlaced", {})])
        return True

    monkeypatch.setattr(click, "confirm", park_more_and_agree)
    assert "Discarded 5 events" in run_command(pipeline, "parked", "discard", "--all").stdout
    assert sorted(fetch_parked_aggregates(pipeline)) == ["a", "late"]


def test_retry_makes_only_the_selection_due_and_is_recorded(pipeline):
    run_command(pipeline, "parked", "retry", "--type", "OrderPaid")
    assert [event["aggregate_id"] for event in run_json(pipeline, "parked", "list", "--state", "retrying")] == ["c"]
    actions = pipeline.sink.execute("SELECT action, selection, row_count FROM tailbox.operator_actions").fetchall()
    assert actions == [("parked retry", "event type OrderPaid", 1)]


def test_urls_that_differ_only_in_their_service_both_count(pipeline, tmp_path, monkeypatch):
    urls = {"first": pipeline.url, "second": pipeline.consumer_url}
    sections = [
        [f"[{name}]", *map("=".join, psycopg.conninfo.conninfo_to_dict(url).items())] for name, url in urls.items()
    ]
    (tmp_path / "services").write_text("\n".join(line for section in sections for line in section))
    monkeypatch.setenv("PGSERVICEFILE", str(tmp_path / "services"))
    pipeline.values |= {
        "TAILBOX_CONSUMER_DATABASE_URL": "service=second",
        "TAILBOX_CONSUMER_DATABASE_URL_A": "service=first",
    }
    with open_consumer_databases(pipeline.settings) as databases:
        assert [database.consumer_names for database in databases] == [["orders"], []]


def test_two_urls_of_one_database_count_once(pipeline):
    other_url = psycopg.conninfo.make_conninfo(pipeline.consumer_url, application_name="other")
    pipeline.values["TAILBOX_CONSUMER_DATABASE_URL_AGAIN"] = other_url
    assert len(run_json(pipeline, "parked", "list")) == 5


def test_prune_deletes_a_retired_consumers_data_only_after_the_retention(pipeline):
    park_events(pipeline, [("d", "OrderPaid", {"cents": 1})])
    pipeline.sink.execute("INSERT INTO tailbox.aggregate_versions VALUES ('orders', 'outbox.event.order', 'a', 1)")
    run_command(pipeline, "retire", "orders", "--yes")
    pipeline.values["TAILBOX_DATABASE_URL"] = ""
    assert not prune(pipeline.settings, 3600, 7200).deleted.total()
    pipeline.sink.execute("UPDATE tailbox.consumers SET retired_at = %s", (datetime.now(UTC) - timedelta(hours=2),))
    assert +prune(pipeline.settings, 3600, 7200).deleted == {"parked_events": 5, "effects": 1, "aggregate_versions": 1}
    assert fetch_column(pipeline.sink, "SELECT outcome FROM tailbox.processed_events").count("discarded") == 5


def test_an_outbox_in_a_consumers_database_is_unpublished_once_it_holds_rows(pipeline):
    assert not has_unpublished_outbox(pipeline.sink)
    park_events(pipeline, [("d", "OrderPaid", {"cents": 1})])
    assert fetch_value(pipeline.sink, "SELECT count(*) FROM tailbox.outbox") == 1
    assert has_unpublished_outbox(pipeline.sink)


def test_versions_are_pruned_only_on_request_and_the_next_version_still_applies(pipeline):
    run_command(pipeline, "parked", "discard", "--all", "--yes")
    consumer = tailbox.Consumer("versioned", aggregates=["order"], versions="in_order")
    consumer.on("Step")(insert_applied_row)
    pipeline.deliver(consumer, make_event("idle", 1, version=1), make_event("blocked", 2, version=1))
    pipeline.deliver(consumer, make_event("blocked", 3, version=3))
    pipeline.sink.execute("UPDATE tailbox.subscriptions SET active = false")  # so that prune needs no Kafka
    pipeline.values["TAILBOX_DATABASE_URL"] = ""
    assert prune(pipeline.settings, 3600, 3600).deleted["aggregate_versions"] == 0
    assert prune(pipeline.settings, 3600, 3600, version_retention=0).deleted["aggregate_versions"] == 1
    pipeline.deliver(consumer, make_event("idle", 4, version=2))
    assert sorted(pipeline.fetch_applied()) == [1, 2, 4]


def test_a_stored_gap_is_critical_without_kafka(pipeline):
    pipeline.sink.execute("UPDATE tailbox.subscriptions SET gap = 'the log was truncated'")
    pipeline.values |= {"TAILBOX_KAFKA_BOOTSTRAP_SERVERS": "", "TAILBOX_CONNECT_URL": ""}
    finding = get_problems(run_json(pipeline, "health"))["consumer", "gap"]
    assert (finding["level"], finding["fix"]) == ("critical", "tailbox recover --consumer orders")
