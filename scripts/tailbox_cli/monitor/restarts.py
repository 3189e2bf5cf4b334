"""When the monitor restarts the connector's task."""

from tailbox_cli.connector.gaps import find_publisher_gap
from tailbox_cli.diagnostics.snapshot import PipelineSnapshot

_HUNG_TASK_SECONDS = 60
_FIRST_BACKOFF_SECONDS = 5
_MAX_BACKOFF_SECONDS = 300
_BACKOFF_RESET_SECONDS = 60


def needs_restart(snapshot: PipelineSnapshot) -> bool:
    outbox, connector = snapshot.outbox, snapshot.connector
    if not outbox or not connector:  # without the database, a gap cannot be ruled out
        return False
    publisher = outbox.publisher
    if publisher.mode != "connector" or publisher.pending_step or publisher.operator_owned:
        return False
    # A RUNNING task is restarted only if it has released the slot. One that is reading may be
    # decoding a huge transaction, which a restart would begin again.
    has_released_slot = outbox.slot is not None and not outbox.slot.active
    is_hung = has_released_slot and (publisher.heartbeat_age_seconds or 0) > _HUNG_TASK_SECONDS
    is_broken = connector.has_failed or (connector.task_state == "RUNNING" and is_hung)
    return is_broken and not find_publisher_gap(outbox, connector)


class RestartPolicy:
    """Exponential backoff, which resets once the task has needed no restart for a minute."""

    def __init__(self) -> None:
        self._backoff_seconds = _FIRST_BACKOFF_SECONDS
        self._not_before = 0.0

    def should_restart(self, snapshot: PipelineSnapshot, now: float) -> bool:
        if not needs_restart(snapshot):
            if now > self._not_before + _BACKOFF_RESET_SECONDS:
                self._backoff_seconds = _FIRST_BACKOFF_SECONDS
            return False
        if now < self._not_before:
            return False
        self._not_before = now + self._backoff_seconds
        self._backoff_seconds = min(2 * self._backoff_seconds, _MAX_BACKOFF_SECONDS)
        return True
