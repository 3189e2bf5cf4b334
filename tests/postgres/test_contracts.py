import pytest

import tailbox
from apps.contract_app import consumer, emit_traffic
from tailbox.consumer.contract import build_contract
from tailbox_cli.maintenance.contracts.sources import check_contract


def check_outbox(pipeline, sample_size, checked_consumer=consumer):
    contract = build_contract(checked_consumer, pipeline.settings.topic_prefix)
    return check_contract(pipeline.settings, contract, None, sample_size)


def test_a_sample_finds_each_problem_in_rare_types(pipeline):
    failing_id = emit_traffic(pipeline)
    report = check_outbox(pipeline, 100)
    assert [(g.event_type, g.schema_version, g.result, g.level, g.event_count) for g in report.groups] == [
        ("OrderCancelled", 1, "no_handler", "warning", 1),
        ("OrderPaid", 1, "no_handler_for_version", "critical", 1),
        ("OrderPaid", 2, "failing", "critical", 1),
        ("OrderPlaced", 1, "accepted", "ok", 1000),
    ]
    assert [(e.field, e.example) for e in report.groups[2].errors] == [("$.method.card.last_digits", str(failing_id))]
    assert 0 < report.groups[3].checked_count < 500
    assert [(h.name, h.closest_name) for h in report.unmatched_handlers] == [("OrderCanceled", "OrderCancelled")]
    assert [topic.closest_name for topic in report.empty_topics] == [pipeline.get_topic_name("invoice")]


def test_checking_everything_finds_a_rare_shape_and_groups_errors_by_field(pipeline):
    emit_traffic(pipeline)
    with pipeline.outbox.transaction():
        for lines in ([{}], [{"price": 1}, {}], [{"price": None}]):
            tailbox.emit(pipeline.outbox, "order", 1, "OrderPlaced", {"lines": lines})
    group = check_outbox(pipeline, None).groups[-1]
    assert (group.checked_count, group.failed_count) == (1003, 3)
    assert sorted((e.event_count, e.field) for e in group.errors) == [(1, "$.lines[*].price"), (2, "$.lines[*].price")]


@pytest.mark.parametrize(
    ("unhandled", "event_types", "expected_status"),
    [
        ("ignore", ["A"], "ok"),
        ("ignore", ["A", "B"], "warning"),
        ("park", ["A", "B"], "critical"),
        ("park", [], "warning"),
    ],
)
def test_the_status_follows_what_the_consumer_would_do(pipeline, unhandled, event_types, expected_status):
    checked_consumer = tailbox.Consumer("c", aggregates=["order"], unhandled=unhandled)
    checked_consumer.on("A")(lambda event, tx: None)
    with pipeline.outbox.transaction():
        tailbox.emit_many(pipeline.outbox, [tailbox.NewEvent("order", 1, name, {}) for name in event_types])
    assert check_outbox(pipeline, 100, checked_consumer).status == expected_status


def test_the_command_prints_the_report_and_exits_as_doctor_does(pipeline):
    emit_traffic(pipeline)
    arguments = ("contracts", "check", "apps.contract_app:consumer")
    assert "Did you mean OrderCancelled?" in pipeline.run_cli(*arguments, expect=2).stdout
    assert (
        pipeline.run_cli_json(*arguments, expect=3, TAILBOX_DATABASE_URL=pipeline.consumer_url)["status"] == "unknown"
    )


def test_ignored_types_are_accepted_without_a_handler(pipeline):
    checked_consumer = tailbox.Consumer("c", aggregates=["order"], unhandled="park", ignore=["B"])
    checked_consumer.on("A")(lambda event, tx: None)
    with pipeline.outbox.transaction():
        tailbox.emit_many(pipeline.outbox, [tailbox.NewEvent("order", 1, name, {}) for name in "AB"])
    report = check_outbox(pipeline, 100, checked_consumer)
    assert (report.status, [group.result for group in report.groups]) == ("ok", ["accepted", "ignored"])


def test_every_handler_of_an_event_must_accept_it(pipeline):
    checked_consumer = tailbox.Consumer("c", aggregates=["order"])
    checked_consumer.on("A")(lambda event, tx: None)

    @checked_consumer.on_any
    def log_event(event: tailbox.Event[dict[str, int]], tx):
        pass

    with pipeline.outbox.transaction():
        tailbox.emit_many(pipeline.outbox, [tailbox.NewEvent("order", 1, *pair) for pair in [("A", []), ("B", {})]])
    assert [group.result for group in check_outbox(pipeline, 100, checked_consumer).groups] == ["failing", "accepted"]
