"""pytest fixtures that need only PostgreSQL. pytest loads this module by itself, so its imports are lazy."""

import os
import secrets
from collections.abc import Iterator
from contextlib import closing, contextmanager
from urllib.parse import quote, urlencode

import pytest
lazy import django.db

from tailbox.settings import CONSUMER_DATABASE, DATABASE, TEST_DATABASE, Database
lazy from tailbox.clients import postgres
lazy from tailbox.storage.migrations import SIDES, migrate
lazy from tailbox.testing import Harness

_DJANGO_FIXTURES = ("transactional_db", "db")


def pytest_addoption(parser: pytest.Parser) -> None:
    description = f"a PostgreSQL login that may create databases, for the tailbox fixtures (default: ${TEST_DATABASE})"
    parser.getgroup("tailbox").addoption("--tailbox-url", metavar="URL", help=description)


def _format_url(server: Database, database_name: str) -> str:
    """Return a URL, not a libpq connection string, because asyncpg and SQLAlchemy read only that."""
    parameters = {name: value for name, value in server.parameters.items() if name != "dbname"}
    login = quote(parameters.pop("user", ""), safe="")
    if password := parameters.pop("password", ""):
        login += ":" + quote(password, safe="")
    address = ""
    if not set(parameters.get("host", "/")) & set("/,:"):
        address = parameters.pop("host") + (f":{parameters.pop('port')}" if "port" in parameters else "")
    query = urlencode(parameters, quote_via=quote)
    return f"postgresql://{login}{'@' if login else ''}{address}/{database_name}{'?' if query else ''}{query}"


@contextmanager
def _create_database(server: Database, template_name: str = "template1") -> Iterator[str]:
    """Yield the URL of a new database, and drop it afterwards."""
    name = f"tailbox_test_{secrets.token_hex(8)}"
    with postgres.connect(server) as connection:
        if template_name.startswith("tailbox_test_"):
            # A pool that ran the application's migrations may still be connected, and a template must not be in use.
            query = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = %s AND usename = user"
            connection.execute(query, (template_name,))
        connection.execute(t"CREATE DATABASE {name:i} TEMPLATE {template_name:i}")
        try:
            yield _format_url(server, name)
        finally:
            connection.execute(t"DROP DATABASE {name:i} WITH (FORCE)")


@pytest.fixture(scope="session")
def tailbox_server_url(pytestconfig: pytest.Config) -> str:
    """The PostgreSQL server on which test databases are created. Override it to start a server of your own."""
    url: str | None = pytestconfig.getoption("--tailbox-url") or os.environ.get(TEST_DATABASE)
    if not url:
        pytest.fail(f"Set {TEST_DATABASE}, or pass --tailbox-url, to a login that may create databases.", pytrace=False)
    return url


@pytest.fixture(scope="session")
def tailbox_template_url(tailbox_server_url: str) -> Iterator[str]:
    """A database with the tailbox schema, of which each test gets a copy. Override it to add your own tables."""
    with _create_database(Database.parse(TEST_DATABASE, tailbox_server_url)) as url:
        with postgres.connect(Database.parse(TEST_DATABASE, url)) as connection:
            migrate(connection, *SIDES)
        yield url


@pytest.fixture
def tailbox_database_url(
    tailbox_server_url: str, tailbox_template_url: str, monkeypatch: pytest.MonkeyPatch
) -> Iterator[str]:
    """This test's own database. TAILBOX_DATABASE_URL and TAILBOX_CONSUMER_DATABASE_URL name it during the test."""
    template_name = Database.parse("tailbox_template_url", tailbox_template_url).parameters["dbname"]
    with _create_database(Database.parse(TEST_DATABASE, tailbox_server_url), template_name) as url:
        monkeypatch.setenv(DATABASE, url)
        monkeypatch.setenv(CONSUMER_DATABASE, url)
        yield url


@pytest.fixture
def tailbox_harness(request: pytest.FixtureRequest) -> Iterator[Harness]:
    """A tailbox.testing.Harness on this test's own database, or on Django's if the test uses pytest-django's."""
    django_fixtures = [name for name in _DJANGO_FIXTURES if name in request.fixturenames]
    has_django_plugin = request.config.pluginmanager.has_plugin("django")
    if has_django_plugin and (django_fixtures or request.node.get_closest_marker("django_db")):
        request.getfixturevalue(django_fixtures[0] if django_fixtures else "db")
        with closing(Harness(django.db.connection, None)) as harness:
            yield harness
    else:
        url = request.getfixturevalue("tailbox_database_url")
        with (
            postgres.connect(Database.parse(TEST_DATABASE, url)) as connection,
            closing(Harness(connection, url)) as harness,
        ):
            yield harness
