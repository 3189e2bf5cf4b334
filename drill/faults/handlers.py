"""Failures of many events at once, during which the other aggregates must not wait."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from drill.bank import BURST_FLAG, OUTAGE_FLAG
from drill.environment import DrillEnvironment

POISON_BURST = "burst of 10,000 poison events"
DEPENDENCY_OUTAGE = "dependency down, each call failing after a second"
# Twice the consumer's own bound, since the drill's load shares the machine and the time includes publishing.
HEALTHY_WAIT_LIMIT_SECONDS = 10
_MEASURED_SECONDS = 6


def _measure_healthy_wait(environment: DrillEnvironment, fault_name: str) -> None:
    deadline, waits = time.monotonic() + _MEASURED_SECONDS, []
    while time.monotonic() < deadline or len(waits) < 3:
        waits.append(environment.wait_for_canaries())
    environment.result.healthy_wait_seconds[fault_name] = max(waits)
    if max(waits) > HEALTHY_WAIT_LIMIT_SECONDS:
        environment.result.violations.append(f"healthy aggregates waited {max(waits):.1f} s: {fault_name}")


@contextmanager
def _fail_events(
    environment: DrillEnvironment, name: str, flag: str, accounts: range, **options: object
) -> Iterator[None]:
    environment.wait_for_canaries()
    (environment.directory / flag).touch()
    entries = environment.write_transfer(accounts, **options)
    _measure_healthy_wait(environment, name)
    yield
    (environment.directory / flag).unlink()
    environment.wait_for_entries(entries)


def emit_poison_burst(environment: DrillEnvironment):
    accounts = range(-20_000, -10_000)
    failures = dict.fromkeys(range(len(accounts)), BURST_FLAG)
    return _fail_events(environment, POISON_BURST, BURST_FLAG, accounts, failures=failures)


def stop_dependency(environment: DrillEnvironment):
    return _fail_events(environment, DEPENDENCY_OUTAGE, OUTAGE_FLAG, range(-2000, -1000), event_type="Verified")
