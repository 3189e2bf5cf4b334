"""One run of the drill: rounds of faults under load, then the count."""

import random
import shutil
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from drill import checker
from drill.bank import MAIN_CONSUMER
from drill.environment import RECOVERY_TIMEOUT_SECONDS, DrillEnvironment, RunConfig, RunResult
from drill.faults.brief import BRIEF_FAULTS
from drill.schedule import Fault, build_rounds
from lab.pipeline import has_uncaught_traceback
from lab.servers import wait_until
from tailbox.clients.waiting import poll_until
from tailbox_cli.stack.native import NativeStack

_BRIEF_FAULTS_PER_ROUND = 4


def _run_round(environment: DrillEnvironment, faults: list[Fault], rng: random.Random, finding_timeout: float) -> None:
    def inject_brief_fault(name: str, delay_seconds: float, rng: random.Random) -> bool:
        time.sleep(delay_seconds)
        return BRIEF_FAULTS[name](environment, rng)

    def is_reported(finding: tuple[str, str]) -> bool:
        return bool(poll_until(lambda: finding in environment.read_problems(), finding_timeout, 1))

    result, started_at = environment.result, time.monotonic()
    brief_count = _BRIEF_FAULTS_PER_ROUND if all(fault.allows_brief_faults for fault in faults) else 0
    with ThreadPoolExecutor(_BRIEF_FAULTS_PER_ROUND) as pool:
        futures = {
            name: pool.submit(inject_brief_fault, name, rng.uniform(0, 2), random.Random(rng.random()))
            for name in rng.sample(sorted(BRIEF_FAULTS), brief_count)
        }
        time.sleep(rng.uniform(0.5, 2))
        with ExitStack() as active_faults:
            for fault in faults:
                active_faults.enter_context(fault.inject(environment))
                if fault.expected_finding and not is_reported(fault.expected_finding):
                    result.violations.append(f"health did not report {fault.expected_finding}: {fault.name}")
            fault_ended_at = time.monotonic()
        environment.wait_for_canaries()
        recovery_seconds = time.monotonic() - fault_ended_at
    names = [fault.name for fault in faults]
    for name in names + [name for name, future in futures.items() if future.result()]:
        result.recovery_seconds[name].append(recovery_seconds)
    round_seconds = time.monotonic() - started_at
    print(f"  {round_seconds:3.0f} s, recovered in {recovery_seconds:4.1f} s: {' + '.join(names)}", flush=True)


def _read_final_audit_counts(environment: DrillEnvironment) -> dict[str, int]:
    """The main consumer's counts, once nothing is parked or in flight, or else at the timeout."""

    def read_counts() -> dict[str, int]:
        consumers = environment.pipeline.run_cli_json("audit").get("consumers") or [{}]
        return consumers[0].get("counts", {})

    def read_counts_if_idle() -> dict[str, int] | None:
        counts = read_counts()
        return None if not counts or counts["parked"] or counts["in_flight"] else counts

    return poll_until(read_counts_if_idle, RECOVERY_TIMEOUT_SECONDS, 1) or read_counts()


def _check_final_state(environment: DrillEnvironment) -> None:
    result, supervisor = environment.result, environment.supervisor
    for kind in ("writer", "prune"):
        supervisor.stop_processes(kind)
    # A reminder is released within 2 s of its time.
    wait_until(
        lambda: environment.fetch_value("source", "SELECT coalesce(max(due_at) + '2 s' < now(), true) FROM reminders")
    )
    environment.wait_for_canaries()
    audit_counts = _read_final_audit_counts(environment)

    with environment.connect("source") as source, environment.connect("sink") as sink:
        ledger, moves = (
            checker.read_ledger(sink, MAIN_CONSUMER),
            checker.read_committed_moves(environment.directory, source),
        )
        counts = checker.check_ledger(ledger, moves, moves.keys()) + checker.check_turnover(sink, moves)
        counts += checker.check_reminders(source, sink)
        retained = {
            key for (key,) in source.execute("SELECT coalesce(payload ->> 'entry', id::text) FROM tailbox.outbox")
        }
        reminders = [key for (key,) in sink.execute("SELECT event_id::text FROM delivered_reminders")]
    result.counts += counts
    if not counts.is_clean:
        result.violations.append(str(counts))

    applied_count = len(retained.intersection(ledger + reminders))
    if (audit_counts.get("applied"), audit_counts.get("missing")) != (applied_count, len(retained) - applied_count):
        result.violations.append(f"audit says {audit_counts}; {applied_count} of {len(retained)} retained are applied")
    if not poll_until(lambda: not environment.read_problems(), 30, 1):
        result.violations.append(f"health still reports {environment.read_problems()}")
    for kind, process in supervisor.exits:
        if has_uncaught_traceback(log := environment.pipeline.read_log(process)):
            result.violations.append(f"a {kind} ended with a traceback: {log[-1500:]}")


def run_drill(
    stack: NativeStack, config: RunConfig, fault_names: tuple[str, ...] = (), finding_timeout_seconds: float = 60
) -> RunResult:
    rng, rounds = random.Random(f"{config.seed}/{config.publisher}"), build_rounds(config, fault_names)
    directory = Path(tempfile.mkdtemp(prefix="tailbox-drill-"))
    print(f"{str(config).capitalize()}: {len(rounds)} rounds. Logs are in {directory} until it passes.", flush=True)
    with ExitStack() as resources:
        environment = DrillEnvironment(stack, directory, config, resources)
        result, stage = environment.result, "the start"
        try:
            environment.wait_for_canaries()
            wait_until(lambda: len(list(directory.glob("ready-*"))) >= 6)
            for faults in rounds:
                stage = " + ".join(fault.name for fault in faults)
                _run_round(environment, faults, rng, finding_timeout_seconds)
            stage = "the final check"
            _check_final_state(environment)
        except TimeoutError as error:
            result.violations.append(f"timeout during {stage}: {error}; health reports {environment.read_problems()}")
        except Exception:  # the other runs continue, and are reported
            result.violations.append(f"error during {stage}: {traceback.format_exc()}")
    if not result.violations:
        shutil.rmtree(directory)
    return result
