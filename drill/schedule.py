"""The lasting faults, and the rounds into which a seed divides them."""

import random
import signal
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial

from drill.environment import DrillEnvironment, RunConfig
from drill.faults import handlers, infrastructure, lifecycle

PUBLISHERS = ("connector", "relay")


@dataclass(frozen=True)
class Fault:
    name: str
    inject: Callable[[DrillEnvironment], AbstractContextManager[object]]
    expected_finding: tuple[str, str] | None = None  # the stage and check that `health` must report
    publisher: str | None = None  # None: either
    broker_count: int | None = None  # None: either
    # False if the fault measures a wait, or needs a particular process to stay alive.
    allows_brief_faults: bool = True

    def applies_to(self, config: RunConfig) -> bool:
        return self.publisher in (None, config.publisher) and self.broker_count in (None, config.broker_count)


_STALL, _LEASE, _SLOT_GAP = ("connector", "progress"), ("relay", "lease"), ("slot", "gap")
_CONSUMER_GAP, _SINK_DOWN = ("consumer", "gap"), ("consumer", "reachable")

# Each of these stays in force while a server fails too.
_PUBLISHER_OUTAGES = [
    Fault(
        "Connect killed before its offsets are flushed",
        partial(infrastructure.kill_server, "connect"),
        _STALL,
        "connector",
    ),
    Fault("connector paused", infrastructure.pause_connector, ("connector", "state"), "connector"),
    Fault("relays killed", partial(infrastructure.signal_relays, signal.SIGKILL), _LEASE, "relay"),
    Fault("relays frozen", partial(infrastructure.signal_relays, signal.SIGSTOP), _LEASE, "relay"),
]
_SERVER_CRASHES = [
    Fault("outbox server crashed", partial(infrastructure.crash_database, "source"), ("slot", "reachable")),
    Fault("consumer server crashed", partial(infrastructure.crash_database, "sink"), _SINK_DOWN),
]
# Each of these runs wherever it applies.
_SPECIFIC_FAULTS = [
    Fault("connector stalled while RUNNING", infrastructure.stall_connector, _STALL, "connector"),
    Fault("slot invalidated", infrastructure.invalidate_slot, _SLOT_GAP, "connector"),
    Fault("failover with a synchronised slot", partial(infrastructure.fail_over, True), None, "connector"),
    Fault("failover without one", partial(infrastructure.fail_over, False), _SLOT_GAP, "connector"),
    Fault("failover under the relay", partial(infrastructure.fail_over, False), None, "relay"),
    Fault("lease holder frozen, then resumed", infrastructure.freeze_lease_holder, None, "relay"),
    Fault("broker killed", partial(infrastructure.kill_server, "kafka"), ("topic", "reachable"), broker_count=1),
    Fault("broker loses its tail", infrastructure.truncate_broker_log, _CONSUMER_GAP, broker_count=1),
    Fault("partition leader killed", infrastructure.kill_partition_leader, broker_count=3),
]
# A seed gives one of these groups of rounds to each publisher, and the next seed swaps them.
_SHARED_ROUNDS = (
    [
        [
            Fault("outbox connections left hanging", partial(infrastructure.hang_connections, "source")),
            Fault("consumer connections left hanging", partial(infrastructure.hang_connections, "sink")),
        ],
        [Fault("records expired unread", infrastructure.expire_unread_records, _CONSUMER_GAP)],
        [Fault("consumers join late, one in each start mode", lifecycle.join_consumers)],
        [Fault("rolling deployment that adds a handler", lifecycle.deploy_new_handler, allows_brief_faults=False)],
    ],
    [
        [
            Fault(handlers.POISON_BURST, handlers.emit_poison_burst, allows_brief_faults=False),
            Fault(handlers.DEPENDENCY_OUTAGE, handlers.stop_dependency, allows_brief_faults=False),
        ],
        [Fault("consumer database restored from a backup", infrastructure.restore_consumer_database, _SINK_DOWN)],
        [Fault("replay, with a kill", lifecycle.replay_consumer)],
        [Fault("partitions added", lifecycle.add_partitions)],
    ],
)
LASTING_FAULTS = {
    fault.name: fault
    for faults in [_PUBLISHER_OUTAGES, _SERVER_CRASHES, _SPECIFIC_FAULTS, *_SHARED_ROUNDS[0], *_SHARED_ROUNDS[1]]
    for fault in faults
}


def build_run_config(seed: int, publisher: str, fault_names: tuple[str, ...] = ()) -> RunConfig:
    """One of a seed's two runs has three brokers. A run of selected faults has them only if one needs them."""
    if fault_names:
        return RunConfig(seed, publisher, max(LASTING_FAULTS[name].broker_count or 1 for name in fault_names))
    return RunConfig(seed, publisher, 3 if (seed // 2 + PUBLISHERS.index(publisher)) % 2 else 1)


def build_rounds(config: RunConfig, fault_names: tuple[str, ...] = ()) -> list[list[Fault]]:
    """Each round's faults are in force together."""
    if fault_names:
        return [[LASTING_FAULTS[name]] for name in fault_names if LASTING_FAULTS[name].applies_to(config)]
    rng = random.Random(f"{config.seed}/{config.publisher}/rounds")
    outages = [fault for fault in _PUBLISHER_OUTAGES if fault.applies_to(config)]
    rounds = [list(pair) for pair in zip(outages, rng.sample(_SERVER_CRASHES, 2), strict=True)]
    rounds += [[fault] for fault in _SPECIFIC_FAULTS if fault.applies_to(config)]
    rounds += _SHARED_ROUNDS[(config.seed + PUBLISHERS.index(config.publisher)) % 2]
    rng.shuffle(rounds)
    return rounds
