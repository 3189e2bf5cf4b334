"""tailbox's own connections work under any database or role setting."""

from datetime import UTC, datetime, timedelta

import psycopg
import pytest

from lab.databases import PGBOUNCER, replace_port, start_pooler
from support import fetch_value
from tailbox.clients import postgres
from tailbox.settings import Database

DATABASE_SETTINGS = {
    "DateStyle": "SQL, DMY",
    "IntervalStyle": "sql_standard",
    "extra_float_digits": "-10",
    "bytea_output": "escape",
    "array_nulls": "off",
    "TimeZone": "Asia/Kolkata",
    "search_path": "acme",
    "default_transaction_isolation": "serializable",
    "statement_timeout": "5s",
    "lock_timeout": "5s",
    "idle_session_timeout": "1min",
    "idle_in_transaction_session_timeout": "1min",
    "transaction_timeout": "1min",
}
VALUES = (datetime(2027, 1, 2, 3, 4, 5, 6, UTC), timedelta(days=-1, seconds=5), 0.1 + 0.2, b"\x00\\", ["a", None])


@pytest.fixture
def url(pipeline):
    for name, value in DATABASE_SETTINGS.items():
        pipeline.outbox.execute(t"ALTER DATABASE {pipeline.name:i} SET {name:i} = {value:l}")
    return pipeline.url


def read_settings(connection, *names):
    return [fetch_value(connection, "SELECT current_setting(%s)", name) for name in names]


@pytest.mark.parametrize("for_handlers", [False, True])
def test_values_round_trip_even_after_reset_all(url, for_handlers):
    with postgres.connect(Database.parse("URL", url), for_handlers=for_handlers) as connection:
        connection.execute("RESET ALL")
        assert postgres.fetch_row(connection, "SELECT %s, %s, %s, %s, %s::text[]", VALUES) == VALUES


def test_own_connections_have_no_timeouts_and_read_committed_isolation(url):
    timeouts = [name for name in DATABASE_SETTINGS if name.endswith("_timeout")]
    with postgres.connect(Database.parse("URL", url)) as connection:
        assert read_settings(connection, *timeouts) == ["0"] * 5
        assert read_settings(connection, "transaction_isolation") == ["read committed"]


def test_handlers_keep_the_search_path_time_zone_date_order_and_statement_limits(url):
    names = ("search_path", "TimeZone", "DateStyle", "statement_timeout", "lock_timeout")
    with postgres.connect(Database.parse("URL", url), for_handlers=True) as connection:
        assert read_settings(connection, *names) == ["acme", "Asia/Kolkata", "ISO, DMY", "5s", "5s"]


def test_options_in_the_url_are_kept(url):
    options = "options=-c%20statement_timeout%3D9s%20-c%20search_path%3Dother"
    with postgres.connect(Database.parse("URL", f"{url}?{options}")) as connection:
        assert read_settings(connection, "statement_timeout", "search_path", "lock_timeout") == ["9s", "other", "0"]


@pytest.mark.skipif(not PGBOUNCER, reason="needs pgbouncer")
def test_a_pooler_works_and_its_other_clients_keep_their_settings(url, tmp_path):
    with start_pooler(tmp_path, url) as port:
        pooled_url = replace_port(url, port)
        with postgres.connect(Database.parse("URL", pooled_url)) as own, psycopg.connect(pooled_url) as other:
            assert postgres.fetch_row(own, "SELECT %s", VALUES[:1]) == VALUES[:1]
            assert read_settings(other, "DateStyle", "statement_timeout") == ["SQL, DMY", "5s"]
