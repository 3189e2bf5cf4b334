"""Every command works under the settings that a database or role may have."""

import pytest

from lab.pipeline import TAILBOX

DATABASE_SETTINGS = {
    "DateStyle": "SQL, DMY",
    "IntervalStyle": "iso_8601",
    "TimeZone": "Pacific/Chatham",
    "extra_float_digits": "-15",
    "bytea_output": "escape",
    "default_transaction_isolation": "serializable",
    "statement_timeout": "20s",
    "idle_session_timeout": "200ms",
    "idle_in_transaction_session_timeout": "200ms",
    "transaction_timeout": "200ms",
}


@pytest.mark.slow
def test_the_commands_work_under_unusual_database_settings(pipeline):
    event_id, *_ = pipeline.emit_steps(10)
    pipeline.emit("failing", -1)
    for connection in (pipeline.outbox, pipeline.sink):
        for name, value in DATABASE_SETTINGS.items():
            connection.execute(t"ALTER DATABASE {connection.info.dbname:i} SET {name:i} = {value:l}")
    pipeline.run_cli("migrate")
    pipeline.run_cli("relay", "--until-idle")
    pipeline.consume(max_attempts=1)
    pipeline.assert_once_and_in_order(10)

    pipeline.spawn(TAILBOX, "relay")
    for command in (["health"], ["doctor", "--relay"], ["audit"]):
        assert pipeline.run_cli_json(*command)["status"] != "unknown"
    assert len(pipeline.run_cli_json("parked", "list")) == 1
    for command in (
        ["audit", "--event", str(event_id)],
        ["parked", "summary"],
        ["parked", "discard", "--all", "--yes"],
        ["effects", "list"],
        ["recover", "--consumer", "steps", "--dry-run"],
        ["prune", "--yes"],
    ):
        pipeline.run_cli(*command)
