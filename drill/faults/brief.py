"""Faults that end by themselves, and run beside a lasting one. Each returns whether it took effect."""

import random
import signal
import time
from collections.abc import Callable
from functools import partial

from drill.environment import DrillEnvironment, Side
from drill.writer import KILL_AFTER_COMMIT, KILL_BEFORE_COMMIT
from tailbox.clients.waiting import poll_until

_CONSUMER_SESSION_SECONDS = 6


def kill_at_commit(kind: str, signal_number: int, environment: DrillEnvironment, rng: random.Random) -> bool:
    """Ask a process to SIGKILL itself at its next commit."""
    processes = [p for p in environment.supervisor.get_live_processes(kind) if environment.is_ready(p.pid)]
    if not processes:
        return False
    (process := rng.choice(processes)).send_signal(signal_number)
    poll_until(lambda: process.poll() is not None, 8)
    return process.poll() == -signal.SIGKILL


def freeze_consumer(environment: DrillEnvironment, rng: random.Random) -> bool:
    if not (processes := environment.supervisor.get_live_processes("consumer")):
        return False
    (process := rng.choice(processes)).send_signal(signal.SIGSTOP)
    time.sleep(_CONSUMER_SESSION_SECONDS + 2)
    process.send_signal(signal.SIGCONT)
    return True


def cut_connections(side: Side, environment: DrillEnvironment, rng: random.Random) -> bool:
    getattr(environment, f"{side}_proxy").cut()
    return True


BRIEF_FAULTS: dict[str, Callable[[DrillEnvironment, random.Random], bool]] = {
    "writer killed before its commit": partial(kill_at_commit, "writer", KILL_BEFORE_COMMIT),
    "writer killed after its commit": partial(kill_at_commit, "writer", KILL_AFTER_COMMIT),
    "consumer killed before its commit": partial(kill_at_commit, "consumer", KILL_BEFORE_COMMIT),
    "consumer killed after its commit": partial(kill_at_commit, "consumer", KILL_AFTER_COMMIT),
    "consumer frozen past its session": freeze_consumer,
    "outbox connections cut": partial(cut_connections, "source"),
    "consumer connections cut": partial(cut_connections, "sink"),
}
