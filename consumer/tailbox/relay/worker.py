"""The relay's main loop: connecting, taking the lease, publishing and retrying."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress

import psycopg

from tailbox.clients import postgres, sqlstates
from tailbox.clients.postgres import Connection
from tailbox.clients.watchdog import Watchdog
from tailbox.errors import GapError, SetupError, TailboxError, format_one_line
from tailbox.relay.kafka_publisher import KafkaPublisher
from tailbox.relay.poller import PAGE_ROWS, LeaseLostError, OutboxPoller
from tailbox.settings import Settings
from tailbox.storage import publisher_state, scheduled_events
from tailbox.storage.migrations import require_schema
from tailbox.storage.outbox import open_outbox, read_outbox

log = logging.getLogger("tailbox")

# The poll interval is short while events arrive, and long once none has for _ACTIVE_SECONDS.
_ACTIVE_POLL_INTERVAL_SECONDS = 0.003
_IDLE_POLL_INTERVAL_SECONDS = 0.015
_ACTIVE_SECONDS = 2.0
_STANDBY_INTERVAL_SECONDS = 0.5
_RETRY_INTERVAL_SECONDS = 1.0
_RELEASE_INTERVAL_SECONDS = 0.5
_PAGE_TIMEOUT_SECONDS = 15.0


def _require_relay_mode(connection: Connection) -> None:
    require_schema(connection, "outbox")
    if publisher_state.read_publisher(connection).mode != "relay":
        raise SetupError(
            "This outbox is not assigned to the relay, and the relay never runs beside the connector. "
            "To switch, run `tailbox unregister`, then `tailbox relay`."
        )


def _is_retryable(error: BaseException) -> bool:
    return postgres.is_transient_error(error) or postgres.get_sqlstate(error) == sqlstates.QUERY_CANCELED


class RelayWorker:
    """One run of a relay. It installs no signal handler of its own, and ends when `stop_requested` is set."""

    def __init__(
        self, settings: Settings, stop_requested: threading.Event, *, rate: float | None, until_idle: bool
    ) -> None:
        self._settings = settings
        self._stop_requested = stop_requested
        self._rate = rate
        self._until_idle = until_idle
        self._kafka_publisher = KafkaPublisher(settings)
        self._poller = OutboxPoller(self._kafka_publisher, "relay")
        self._is_assigned = False
        self.published_count = 0

    def require_servers(self) -> None:
        """Raise Unreachable unless PostgreSQL and Kafka answer. `run` would wait for them."""
        with closing(open_outbox(self._settings)):
            self._kafka_publisher.brokers.list_topic_names(self._settings.topic_prefix)

    def run(self, on_started: Callable[[], None] = lambda: None) -> None:
        """`on_started` is called once the setup has been checked, or the database has proved unreachable."""
        try:
            with Watchdog(_PAGE_TIMEOUT_SECONDS) as watchdog:
                while not self._stop_requested.is_set():
                    try:
                        with open_outbox(self._settings) as connection:
                            self._assign_outbox(connection)
                            self._serve_connection(connection, watchdog, on_started)
                    except (TailboxError, psycopg.Error) as error:
                        if not _is_retryable(error):
                            raise
                        on_started()
                        log.warning("%s. Retrying.", format_one_line(error).rstrip("."))
                        self._stop_requested.wait(_RETRY_INTERVAL_SECONDS)
        finally:
            self._kafka_publisher.reset()

    def _assign_outbox(self, connection: Connection) -> None:
        """Only on the first connection, so that a relay on standby does not undo `tailbox unregister`."""
        if self._is_assigned:
            return
        outbox = read_outbox(connection, self._settings.name)
        if old_slot := outbox.unfinished_adopted_slot:
            raise SetupError(f"The old connector's slot {old_slot.name} has not passed the adoption yet. Wait for it.")
        if not (outbox.slot and outbox.slot.is_in_current_database):
            publisher_state.assign_relay(connection, self._settings.name, self._settings.topic_prefix)
        self._is_assigned = True

    def _serve_connection(self, connection: Connection, watchdog: Watchdog, on_started: Callable[[], None]) -> None:
        while not self._stop_requested.is_set():
            with watchdog.watching(connection):
                _require_relay_mode(connection)
                has_lease = self._poller.acquire_lease(connection)
            on_started()
            if not has_lease:
                self._stop_requested.wait(_STANDBY_INTERVAL_SECONDS)
                continue
            log.info("Publishing as %s", self._poller.holder)
            try:
                self._publish_pages(connection, watchdog)
            except LeaseLostError:
                log.warning("Another process has taken the lease; standing by")
            except GapError:
                raise
            except TailboxError as error:
                if self._until_idle and isinstance(error, SetupError):
                    self._poller.release_lease()
                    raise
                log.warning("%s Retrying.", error)
                with suppress(LeaseLostError), watchdog.watching(connection):
                    self._poller.save_cursor(attempt_count=1, error=str(error))
                self._stop_requested.wait(_RETRY_INTERVAL_SECONDS)
        with watchdog.watching(connection):
            publisher_state.release_lease(connection, self._poller.holder)

    def _publish_pages(self, connection: Connection, watchdog: Watchdog) -> None:
        max_rows = PAGE_ROWS if self._rate is None else max(1, min(PAGE_ROWS, int(self._rate / 10)))
        release_at = active_until = 0.0
        while not self._stop_requested.is_set():
            started_at = time.monotonic()
            with watchdog.watching(connection):
                if started_at >= release_at:
                    has_released = scheduled_events.release_due_events(connection) > 0
                    release_at = started_at + (0 if has_released else _RELEASE_INTERVAL_SECONDS)
                row_count = self._poller.publish_page(max_rows)
            self.published_count += row_count or 0
            if row_count:
                active_until = started_at + _ACTIVE_SECONDS
            if row_count is None and self._until_idle:
                self._stop_requested.set()
            elif row_count is None:
                with watchdog.watching(connection):
                    self._wait_for_commit(release_at, active_until)
            elif self._rate:
                self._stop_requested.wait(started_at + row_count / self._rate - time.monotonic())
        with watchdog.watching(connection):
            self._poller.advance_watermark()

    def _wait_for_commit(self, deadline: float, active_until: float) -> None:
        while (now := time.monotonic()) < deadline:
            interval_seconds = _ACTIVE_POLL_INTERVAL_SECONDS if now < active_until else _IDLE_POLL_INTERVAL_SECONDS
            if self._stop_requested.wait(interval_seconds) or self._poller.has_new_commits():
                return
