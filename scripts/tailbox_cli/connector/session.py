"""An outbox and its connector, locked for one command."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tailbox.clients import postgres
from tailbox.clients.postgres import Connection
from tailbox.clients.waiting import poll_until
from tailbox.errors import GapError, SetupError, TailboxError
from tailbox.settings import CONNECT, Settings
from tailbox.storage.outbox import Outbox, open_outbox, read_outbox
from tailbox.storage.publisher_state import try_lock_publisher
from tailbox.storage.slots import get_wal_lsn, has_slot_confirmed
from tailbox_cli.connector.config import ADDRESS_KEYS, build_connection_keys
from tailbox_cli.connector.gaps import find_publisher_gap
from tailbox_cli.connector.rest_client import Connect
from tailbox_cli.diagnostics.checks.health import check_health
from tailbox_cli.diagnostics.collectors.pipeline import SnapshotCollector

# Receives one line of progress.
type ProgressCallback = Callable[[str], None]

_STATE_TIMEOUT_SECONDS = 60
# Just after a restart, the status can still be that of the old task.
_FAILED_POLLS_BEFORE_ERROR = 10


def ignore_progress(line: str) -> None:
    """The default ProgressCallback."""


class PublisherSession:
    """The attributes are the state at the start of the command."""

    def __init__(self, settings: Settings, connection: Connection, *, use_connect: bool) -> None:
        self.settings = settings
        self.connection = connection
        self.outbox: Outbox = read_outbox(connection, settings.name)
        self.publisher = self.outbox.publisher
        self.connect = Connect(settings) if use_connect else None
        self.connector = self.connect.read_connector() if self.connect else None
        self.gap = find_publisher_gap(self.outbox, self.connector)

    def require_own_connector(self, *, move: bool = False) -> None:
        """Raise SetupError if the connector of this name reads another database."""
        if self.connector is None:
            return
        address = [self.connector.config.get(key) for key in ADDRESS_KEYS]
        expected_keys = build_connection_keys(self.settings)
        is_registered = address == [(self.publisher.config or {}).get(key) for key in ADDRESS_KEYS]
        if address == [expected_keys[key] for key in ADDRESS_KEYS] or (move and is_registered):
            return
        advice = "Choose another TAILBOX_NAME."
        if is_registered:
            advice += " If this is the same database at a new address, pass --move to register or recover."
        host, port, database = address
        raise SetupError(f"Connector {self.settings.name} reads another database: {host}:{port}/{database}. {advice}")

    def require_no_gap(self) -> None:
        if self.gap:
            raise GapError(f"There is a gap: {self.gap}. Run `tailbox recover`, which resends from the outbox.")

    def stop_connector(self, timeout_seconds: float = _STATE_TIMEOUT_SECONDS) -> None:
        if self.connect and self.connector:
            self.connect.stop()
            self.wait_until_stopped(timeout_seconds)

    def wait_until_stopped(self, timeout_seconds: float = _STATE_TIMEOUT_SECONDS) -> None:
        def is_stopped() -> bool:
            connector = self.connect.read_connector() if self.connect else None
            return connector is not None and connector.state == "STOPPED" and connector.task_state is None

        if not poll_until(is_stopped, timeout_seconds):
            raise TailboxError(f"The connector was not STOPPED after {timeout_seconds:g} s. See `tailbox health`.")

    def wait_until_streaming(self, timeout_seconds: float) -> None:
        """The slot passes the current LSN only once Kafka has acknowledged every record before it."""
        lsn, failed_poll_count = get_wal_lsn(self.connection), 0

        def is_streaming() -> bool:
            nonlocal failed_poll_count
            connector = self.connect.read_connector() if self.connect else None
            failed_poll_count = failed_poll_count + 1 if connector and connector.has_failed else 0
            if connector and failed_poll_count > _FAILED_POLLS_BEFORE_ERROR:
                raise TailboxError(f"The connector failed: {connector.cause}. Fix that, then run `tailbox restart`.")
            is_running = connector is not None and connector.task_state == "RUNNING"
            return is_running and has_slot_confirmed(self.connection, self.settings.name, lsn)

        if not poll_until(is_streaming, timeout_seconds, 0.2):
            findings = check_health(SnapshotCollector(self.settings).collect_publisher()).findings
            causes = "; ".join(f.found for f in findings if f.level != "ok") or "see the worker's log"
            raise TailboxError(f"No events flowed within {timeout_seconds:g} s: {causes}. See `tailbox health`.")


@contextmanager
def open_session(settings: Settings, *, use_connect: bool | None = None) -> Iterator[PublisherSession]:
    """Only one session is open at a time. The lock's transaction never writes, so a new slot does not wait for it."""
    with open_outbox(settings) as connection, postgres.connect(settings.database) as lock, lock.transaction():
        lock.execute("SET LOCAL idle_in_transaction_session_timeout = 0")
        if not poll_until(lambda: try_lock_publisher(lock), _STATE_TIMEOUT_SECONDS):
            raise TailboxError("Another register, recover, repartition or unregister is still running. Wait for it.")
        if use_connect is None:
            use_connect = CONNECT in settings.values
        yield PublisherSession(settings, connection, use_connect=use_connect)
