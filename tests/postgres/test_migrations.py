"""Installing and upgrading the schema, and meeting a schema of another release."""

import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

import tailbox
from lab.pipeline import ROOT
from lab.servers import wait_until
from support import fetch_column, fetch_value
from tailbox.clients import postgres
from tailbox.storage import migrations
from tailbox.storage.outbox import ROWS_OF_COMMIT, open_outbox
from tailbox.storage.publisher_state import Cursor, read_publisher
from tailbox_cli.stack import downloads

MIGRATION_FILES = sorted(ROOT.glob("sql/*.sql"))
RELEASED_FILES = MIGRATION_FILES[:3]


def list_tables(connection):
    return set(fetch_column(connection, "SELECT tablename FROM pg_tables WHERE schemaname = 'tailbox'"))


@pytest.fixture
def empty_pipeline(pipeline):
    for connection in (pipeline.outbox, pipeline.sink):
        connection.execute("DROP SCHEMA tailbox CASCADE")
    return pipeline


@pytest.fixture
def released_pipeline(empty_pipeline):
    for path in RELEASED_FILES:
        empty_pipeline.outbox.execute(path.read_text())
    return empty_pipeline


def migrate_outbox(pipeline):
    with postgres.connect(pipeline.settings.database) as connection:
        return migrations.migrate(connection, "outbox")


def test_migrate_is_safe_to_run_concurrently_and_again(empty_pipeline):
    barrier = threading.Barrier(6)

    def migrate_both_sides(_):
        with postgres.connect(empty_pipeline.settings.database) as connection:
            barrier.wait()
            return migrations.migrate(connection, "outbox", "consumer")

    with ThreadPoolExecutor(6) as pool:
        assert sorted(map(len, pool.map(migrate_both_sides, range(6)))) == [0, 0, 0, 0, 0, len(MIGRATION_FILES) - 1]
    assert "already up to date" in empty_pipeline.run_cli("migrate").stdout


def test_each_side_installs_alone(empty_pipeline):
    empty_pipeline.run_cli("migrate", "--only", "outbox")
    assert list_tables(empty_pipeline.outbox) & {"outbox", "processed_events"} == {"outbox"}
    assert not list_tables(empty_pipeline.sink)
    empty_pipeline.run_cli("migrate", TAILBOX_DATABASE_URL="")
    assert list_tables(empty_pipeline.sink) & {"outbox", "processed_events"} == {"processed_events"}


def test_the_sql_works_without_python_and_twice(empty_pipeline):
    psql = [downloads.install_postgres() / "psql", "-qv", "ON_ERROR_STOP=1", "-v", "role=tailbox_connector", "-f", "-"]
    from_files = "".join(path.read_text() for path in [*MIGRATION_FILES, *ROOT.glob("sql/grants/*.sql")])
    from_command = empty_pipeline.run_cli("migrate", "--sql", "--grant", "producer=tailbox_connector").stdout
    for script in (from_files, from_command):
        subprocess.run([*psql, empty_pipeline.url], input=script, text=True, check=True)
    assert {"outbox", "processed_events"} <= list_tables(empty_pipeline.outbox)


def test_a_producer_emits_before_during_and_after_the_upgrade(released_pipeline):
    released_pipeline.emit("a", 0)
    with psycopg.connect(released_pipeline.url) as open_writer, ThreadPoolExecutor() as pool:
        tailbox.emit_many(open_writer, [tailbox.NewEvent("order", "a", "Step", {"n": n}) for n in (2, 3)])
        upgrade = pool.submit(migrate_outbox, released_pipeline)
        wait_until(lambda: fetch_value(released_pipeline.outbox, "SELECT count(*) FROM pg_locks WHERE NOT granted"))
        released_pipeline.emit("a", 1)  # would wait for `open_writer` if the migration did
        open_writer.commit()
        assert "0003_outbox_publisher" in upgrade.result()
    released_pipeline.emit("a", 4)
    query = (
        f"SELECT payload -> 'n' FROM tailbox.commits c JOIN tailbox.outbox o ON {ROWS_OF_COMMIT} ORDER BY stamp, seq"
    )
    assert fetch_column(released_pipeline.outbox, query) == [0, 1, 2, 3, 4]


def test_schema_sql_upgrades_a_released_schema(released_pipeline):
    for statement in tailbox.schema_sql():
        released_pipeline.outbox.execute(statement)
    assert migrations.find_missing_migrations(released_pipeline.outbox, *migrations.SIDES) == []


def test_the_upgrade_keeps_the_relays_cursor(released_pipeline):
    released_pipeline.outbox.execute("""
        UPDATE tailbox.publisher SET cursor = '{"origin": "1/1", "done": "5:5:", "batch": null, "stamp": 8, "seq": 7,
                                                "last_stamp": 8, "next_floor": 6, "floor_after": 4}'""")
    migrate_outbox(released_pipeline)
    assert read_publisher(released_pipeline.outbox).cursor == Cursor("1/1", "5:5:", None, 8, 7, 8, 6, 4)


def test_an_older_schema_is_refused_with_the_step_to_take(released_pipeline):
    with pytest.raises(tailbox.SetupError, match=r"without 0003_outbox_publisher.*tailbox migrate"):
        open_outbox(released_pipeline.settings)


@pytest.mark.parametrize("operation", [lambda pipeline: open_outbox(pipeline.settings), migrate_outbox])
def test_a_newer_schema_is_refused_with_the_step_to_take(pipeline, operation):
    pipeline.outbox.execute("INSERT INTO tailbox.migrations VALUES ('0999_outbox_future')")
    with pytest.raises(tailbox.SetupError, match=r"0999_outbox_future.*Upgrade tailbox"):
        operation(pipeline)


def test_a_newer_consumer_side_does_not_affect_the_outbox_side(pipeline):
    pipeline.outbox.execute("INSERT INTO tailbox.migrations VALUES ('0999_consumer_future')")
    assert migrate_outbox(pipeline) == []


def test_the_first_query_of_the_released_commands_fails_with_the_step_to_take(pipeline):
    with pytest.raises(psycopg.Error, match="upgrade tailbox"):
        pipeline.outbox.execute(
            "SELECT adopted_lsn - '0/0', slot_start - '0/0', now() - beat_at FROM tailbox.publisher"
        )
