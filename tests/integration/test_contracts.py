from apps.contract_app import emit_traffic


def test_kafka_gives_the_same_report_as_the_outbox_and_shows_malformed_records(pipeline):
    emit_traffic(pipeline)
    pipeline.relay_once()
    arguments = ("contracts", "check", "apps.contract_app:consumer", "--all")
    from_outbox = pipeline.run_cli_json(*arguments, expect=2)
    pipeline.produce((b"1", b"{}", [("eventType", b"OrderPlaced")]))
    from_kafka = pipeline.run_cli_json(*arguments, expect=2, TAILBOX_DATABASE_URL="")
    malformed = from_kafka["groups"].pop(0)
    assert from_kafka == from_outbox | {"source": "kafka"}
    assert (malformed["result"], malformed["failed_count"]) == ("malformed", 1)
