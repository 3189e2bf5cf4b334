"""`up` and `down`: everything that is the same for both kinds of stack."""

import platform
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock
from psycopg import sql

from tailbox.clients import postgres
from tailbox.clients.kafka import Brokers
from tailbox.clients.waiting import poll_until
from tailbox.errors import SetupError, TailboxError, Unreachable
from tailbox.settings import (
    CONNECT,
    CONNECTOR_DATABASE,
    CONSUMER_DATABASE,
    DATABASE,
    NAME,
    PARTITIONS,
    TOPIC_PREFIX,
    Database,
    Settings,
)
from tailbox.storage import grants, migrations
from tailbox.storage.publisher_state import read_publisher
from tailbox_cli.connector import registration
from tailbox_cli.connector.rest_client import Connect
from tailbox_cli.stack import definition
from tailbox_cli.stack.compose import ComposeStack
from tailbox_cli.stack.docker_requirements import find_docker_problem
from tailbox_cli.stack.env_file import update_env_file
from tailbox_cli.stack.native import NativeStack
from tailbox_cli.stack.progress import ProgressCallback, ignore_progress
from tailbox_cli.stack.state import Kind, State

type Stack = NativeStack | ComposeStack

_READY_TIMEOUT_SECONDS = 180
_MAX_NAME_STEM_LENGTH = 54  # with its suffix, a slot's name has at most 63 characters


def _require_supported_platform() -> None:
    if platform.system() == "Windows":
        raise SetupError(
            "The local stack does not run on Windows itself. Install WSL with `wsl --install`, "
            "then install tailbox and run this command inside it."
        )


def _create_directory(directory: Path) -> None:
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    (directory / ".gitignore").write_text("*\n")


def _build_stack(directory: Path, state: State, on_progress: ProgressCallback) -> Stack:
    return (NativeStack if state.kind == "native" else ComposeStack)(directory, state, on_progress)


def _choose_kind(requested_kind: Kind | None, on_progress: ProgressCallback) -> Kind:
    if requested_kind == "native":
        return "native"
    problem = find_docker_problem()
    if problem is None:
        return "compose"
    if requested_kind == "compose":
        raise SetupError(f"The Compose stack cannot run: {problem}. Fix that, or run `tailbox up --native`.")
    on_progress(f"Running the servers natively, because {problem}")
    return "native"


def open_stack(directory: Path, kind: Kind | None = None, on_progress: ProgressCallback = ignore_progress) -> Stack:
    """The stack kept in `directory`, or a new one."""
    _create_directory(directory)
    state = State.load(directory)
    if state is None:
        state = State(_choose_kind(kind, on_progress))
        state.save(directory)
    elif kind not in (None, state.kind):
        raise SetupError(f"The stack here is a {state.kind} one. To change, first run `tailbox down --delete-data`.")
    elif state.kind == "compose" and (problem := find_docker_problem()):
        raise SetupError(
            f"The stack here is a Compose one, and {problem}. Fix that, or give up its data with "
            "`tailbox down --delete-data` and then run `tailbox up --native`."
        )
    return _build_stack(directory, state, on_progress)


def wait_until_ready(stack: Stack, service: str) -> None:
    probe: Callable[[], object]
    if service == "postgres":
        database = Database.parse("the stack", stack.state.database_url("postgres"))
        probe = lambda: postgres.connect(database).close()  # noqa: E731
    elif service == "kafka":
        brokers = Brokers(Settings(stack.state.settings()), {"reconnect.backoff.max.ms": 200})
        probe = lambda: brokers.list_topic_names("", timeout=0.5)  # noqa: E731
    else:
        probe = Connect(Settings(stack.state.settings())).require_healthy

    def is_ready() -> bool:
        with suppress(Unreachable):
            probe()
            return True
        if not stack.is_running(service):
            raise stack.build_error(service, "stopped while starting")
        return False

    if not poll_until(is_ready, _READY_TIMEOUT_SECONDS):
        raise stack.build_error(service, f"was not ready after {_READY_TIMEOUT_SECONDS} s")


def boot(stack: Stack, *, with_connect: bool = True) -> None:
    stack.on_progress(
        f"Starting PostgreSQL {definition.get_version('postgres')} and Kafka {definition.get_version('kafka')}"
    )
    stack.start("postgres")
    stack.start("kafka")
    if with_connect:
        stack.on_progress(f"Starting Kafka Connect with Debezium {definition.get_version('connect')}")
        stack.start("connect")  # it waits for the broker by itself
    for service in ("postgres", "kafka", "connect")[: 3 if with_connect else 2]:
        wait_until_ready(stack, service)


def _install_outbox(settings: Settings) -> None:
    with postgres.connect(settings.database) as connection:
        migrations.migrate(connection, *migrations.SIDES)
        grants.grant_privileges(connection, "connector", definition.CONNECTOR_ROLE)


def provision(state: State, name: str = definition.OUTBOX_DATABASE) -> None:
    """Create an outbox database, a consumer database and the connector's role, and install the schema."""
    with postgres.connect(Database.parse("the stack", state.database_url("postgres"))) as admin:
        role = definition.CONNECTOR_ROLE
        if not admin.execute("SELECT FROM pg_roles WHERE rolname = %s", (role,)).rowcount:
            password = state.connector_password.encode()
            verifier = admin.pgconn.encrypt_password(password, role.encode(), b"scram-sha-256").decode()
            admin.execute(t"CREATE ROLE {role:i} LOGIN REPLICATION PASSWORD {verifier:l}")
        for database in (name, f"{name}_consumer"):
            if not admin.execute("SELECT FROM pg_database WHERE datname = %s", (database,)).rowcount:
                admin.execute(sql.SQL("CREATE DATABASE {}").format(sql.Identifier(database)))
    settings = Settings(state.settings(name))
    _install_outbox(settings)
    with postgres.connect(settings.consumer_database) as connection:
        migrations.migrate(connection, "consumer")


def _delete_stack(stack: Stack) -> None:
    """Delete the stack's data and state, and keep its logs. An unusable Docker does not prevent that."""
    try:
        stack.stop(delete_data=True)
    except TailboxError as error:
        if not isinstance(stack, ComposeStack):
            raise
        stack.on_progress(
            f"Warning: {error} Any containers and volumes remain; once Docker works, remove them with "
            f"`docker compose --project-name {stack.project_name} down --volumes`."
        )
    State.delete(stack.directory)


def _start_servers(directory: Path, kind: Kind | None, with_connect: bool, on_progress: ProgressCallback) -> Stack:
    """Start and provision the servers. A first start that does not finish leaves no state behind."""
    if (state := State.load(directory)) and not state.env_entries:  # the first `up` was killed
        _delete_stack(_build_stack(directory, state, on_progress))
    stack = open_stack(directory, kind, on_progress)
    try:
        boot(stack, with_connect=with_connect)
        provision(stack.state)
    except BaseException:
        if not stack.state.env_entries:
            _delete_stack(stack)
            alternative = " `tailbox up --native` does not need Docker." if stack.state.kind == "compose" else ""
            on_progress(f"The first start failed, so the stack was removed.{alternative}")
        raise
    return stack


def _register_connector(settings: Settings) -> None:
    """Unless the user has given this outbox to the relay."""
    with postgres.connect(settings.database) as connection:
        publisher = read_publisher(connection)
    if publisher.mode != "relay":
        # PostgreSQL has a new port if its old one was taken while the stack was down.
        registration.register(settings, registration.Options(move=True))


def up(
    project: Path, kind: Kind | None, *, with_connect: bool, on_progress: ProgressCallback = ignore_progress
) -> Settings:
    _require_supported_platform()
    user_settings = Settings.load()
    names = {NAME: user_settings.name, TOPIC_PREFIX: user_settings.topic_prefix}
    directory = project / ".tailbox"
    _create_directory(directory)
    with FileLock(directory / "lock"):
        stack = _start_servers(directory, kind, with_connect, on_progress)
        values = stack.state.settings() | names
        if not stack.is_running("connect"):
            values = {name: value for name, value in values.items() if name not in (CONNECT, CONNECTOR_DATABASE)}
        for name in update_env_file(project / ".env", stack.state.env_entries, values):
            on_progress(f".env had another {name}, which is now a comment")
        stack.state.env_entries = {name: value for name, value in values.items() if name not in names}
        stack.state.save(directory)
        settings = Settings(values | {PARTITIONS: str(user_settings.partitions)})
        # The consumers' database has an outbox too, for the events that handlers emit.
        consumer_name = f"{user_settings.name[:_MAX_NAME_STEM_LENGTH]}_consumer"
        consumer_values = stack.state.settings(definition.CONSUMER_DATABASE) | {NAME: consumer_name}
        consumer_values[CONSUMER_DATABASE] = consumer_values[DATABASE]
        consumer_settings = Settings({**settings.values, **consumer_values})
        _install_outbox(consumer_settings)
        if with_connect:
            _register_connector(settings)
            _register_connector(consumer_settings)
    return settings


def down(project: Path, *, delete_data: bool, on_progress: ProgressCallback = ignore_progress) -> bool:
    """Returns whether there was a stack."""
    _require_supported_platform()
    directory = project / ".tailbox"
    if not directory.exists():
        return False
    with FileLock(directory / "lock"):
        if (state := State.load(directory)) is None:
            return False
        if not delete_data:
            open_stack(directory, on_progress=on_progress).stop(delete_data=False)
            return True
        _delete_stack(_build_stack(directory, state, on_progress))
        update_env_file(project / ".env", state.env_entries, {})
    shutil.rmtree(directory)
    return True
