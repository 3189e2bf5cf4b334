"""A temporary stack, and separate pipelines on it."""

import hashlib
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import psycopg

from tailbox.clients.waiting import poll_until
from tailbox.storage import grants, migrations
from tailbox_cli.stack import definition, local
from tailbox_cli.stack.state import Kind, State


def wait_until[T](
    condition: Callable[[], T], timeout_seconds: float = 60, description: str = "", interval_seconds: float = 0.05
) -> T:
    if not (result := poll_until(condition, timeout_seconds, interval_seconds)):
        raise TimeoutError(f"Still false after {timeout_seconds:g} s: {description or condition}")
    return result


def make_unique_name(stem: str) -> str:
    return f"{stem}{uuid.uuid4().hex[:8]}"


@contextmanager
def open_temporary_stack(kind: Kind = "native") -> Iterator[local.Stack]:
    """A stack with no server started yet."""
    directory = Path(tempfile.mkdtemp(prefix="tailbox-lab-"))
    stack = local.open_stack(directory, kind)
    try:
        yield stack
    finally:
        stack.stop(delete_data=True)
    shutil.rmtree(directory)  # after an error the logs stay


def start_postgres(stack: local.Stack) -> None:
    """Start PostgreSQL alone, for tests."""
    restart_service(stack, "postgres")
    if "kafka" not in stack.state.ports:
        stack.state.claim_port("kafka")  # a pipeline's settings name the broker, even if it never starts
        stack.state.save(stack.directory)
    with psycopg.connect(stack.state.database_url("postgres"), autocommit=True) as admin:
        # Tests kill the server and never the operating system, so nothing that was written is lost.
        admin.execute("ALTER SYSTEM SET fsync = off")
        admin.execute("SELECT pg_reload_conf()")


def clone_databases(state: State, name: str) -> None:
    """Create the migrated databases `name` and `name`_consumer from templates, which is faster than migrating."""
    schema = "".join([*migrations.schema_sql(), grants.build_grant_sql("connector", definition.CONNECTOR_ROLE)])
    template = f"template_{hashlib.sha256(schema.encode()).hexdigest()[:12]}"
    with psycopg.connect(state.database_url("postgres"), autocommit=True) as admin:
        # The lock keeps one process from connecting to a template while another copies it.
        admin.execute("SELECT pg_advisory_lock(hashtext('lab templates'))")
        is_complete = t"SELECT FROM pg_database WHERE datname = {template} AND NOT datallowconn"
        if not admin.execute(is_complete).rowcount:
            local.provision(state, template)
            for database in (f"{template}_consumer", template):
                admin.execute(t"ALTER DATABASE {database:i} ALLOW_CONNECTIONS false")
        for suffix in ("", "_consumer"):
            admin.execute(t"CREATE DATABASE {name + suffix:i} TEMPLATE {template + suffix:i}")


@contextmanager
def start_temporary_stack(
    kind: Kind = "native", *, with_connect: bool = True, prepare: Callable[[local.Stack], None] = lambda _: None
) -> Iterator[local.Stack]:
    with open_temporary_stack(kind) as stack:
        prepare(stack)
        local.boot(stack, with_connect=with_connect)
        yield stack


def restart_service(stack: local.Stack, service: str) -> None:
    """Start a server again if it is down, and wait for it."""
    stack.start(service)
    local.wait_until_ready(stack, service)
