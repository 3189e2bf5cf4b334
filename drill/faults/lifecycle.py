"""Events in a consumer's life: late starts, a replay, a deployment and added partitions."""

import json
import time
from collections.abc import Iterator, Set
from contextlib import closing, contextmanager

import confluent_kafka

from drill import checker
from drill.bank import CONCURRENCY_BY_STYLE, MAIN_CONSUMER
from drill.environment import RECOVERY_TIMEOUT_SECONDS, DrillEnvironment
from drill.supervisor import Service
from drill.writer import HOT_ACCOUNT_COUNT
from lab.pipeline import TAILBOX
from lab.servers import make_unique_name, wait_until
from tailbox.clients.waiting import poll_until
from tailbox.settings import BROKERS


def _read_committed_moves(environment: DrillEnvironment) -> dict[str, checker.Move]:
    with environment.connect("source") as source:
        return checker.read_committed_moves(environment.directory, source)


def _read_ledger(environment: DrillEnvironment, name: str) -> list[str]:
    with environment.connect("sink") as sink:
        return checker.read_ledger(sink, name)


def _read_outbox_entries(environment: DrillEnvironment) -> set[str]:
    return set(environment.fetch_value("source", "SELECT array_agg(payload ->> 'entry') FROM tailbox.outbox"))


def _read_kafka_entries(environment: DrillEnvironment) -> set[str]:
    pipeline, entries = environment.pipeline, set()
    config = {"bootstrap.servers": pipeline.values[BROKERS], "group.id": "drill", "enable.partition.eof": True}
    topic, watermarks = pipeline.get_topic_name("account"), pipeline.get_watermarks("account")
    with closing(confluent_kafka.Consumer(config | {"enable.auto.commit": False})) as reader:
        reader.assign([confluent_kafka.TopicPartition(topic, n, low) for n, (low, _) in enumerate(watermarks)])
        unfinished_partitions = set(range(len(watermarks)))
        while unfinished_partitions:
            for message in reader.consume(10_000, 0.2):
                if message.error():
                    unfinished_partitions.discard(message.partition())
                else:
                    entries.add(json.loads(message.value()).get("entry"))
    return entries


def _start_consumer(environment: DrillEnvironment, start: str, style: str) -> str:
    name = make_unique_name(f"{start}_")
    variables = environment.supervisor.get_services("consumer")[0].environment | {
        "DRILL_CONSUMER": name,
        "DRILL_START": start,
        "DRILL_HANDLER_STYLE": style,
    }
    environment.supervisor.services.append(Service(name, (TAILBOX, "consume", environment.config.consumer), variables))
    return name


def _wait_for_ledger_row(environment: DrillEnvironment, name: str, condition: str = "true") -> None:
    query = f"SELECT EXISTS (SELECT FROM ledger WHERE consumer = %s AND {condition})"
    wait_until(lambda: environment.fetch_value("sink", query, name), 90, f"{name} has a row with {condition}", 0.2)


def _check_consumer(environment: DrillEnvironment, name: str, optional_entries: Set[str]) -> None:
    """The consumer must apply everything that is committed now, apart from `optional_entries`."""
    expected_entries = _read_committed_moves(environment).keys() - optional_entries
    poll_until(lambda: expected_entries.issubset(_read_ledger(environment, name)), RECOVERY_TIMEOUT_SECONDS, 1)
    ledger = _read_ledger(environment, name)
    counts = checker.check_ledger(ledger, _read_committed_moves(environment), expected_entries)
    environment.result.counts += counts
    if not counts.is_clean:
        environment.result.violations.append(f"consumer {name}: {counts}")


def _retire_consumer(environment: DrillEnvironment, name: str) -> None:
    environment.supervisor.stop_processes(name)
    environment.run_until_success("retire", name, "--yes")


@contextmanager
def _pause_pruning(environment: DrillEnvironment) -> Iterator[None]:
    """So that the checker and the consumer see the same retained history."""
    with environment.supervisor.suspend_restarts_temporarily("prune") as processes:
        for process in processes:
            process.wait(60)
        yield


@contextmanager
def join_consumers(environment: DrillEnvironment) -> Iterator[None]:
    with _pause_pruning(environment):
        already_applied = set(_read_ledger(environment, MAIN_CONSUMER))
        optional_entries = {
            "earliest": already_applied - _read_kafka_entries(environment),
            "outbox": already_applied - _read_outbox_entries(environment),
        }
        starts = zip(("earliest", "outbox", "latest"), CONCURRENCY_BY_STYLE, strict=True)
        names = {start: _start_consumer(environment, start, style) for start, style in starts}
        _wait_for_ledger_row(environment, names["latest"])
        optional_entries["latest"] = _read_committed_moves(environment).keys()
        _wait_for_ledger_row(environment, names["outbox"])
    for process in environment.supervisor.get_live_processes(names["outbox"]):
        process.kill()
    yield
    environment.wait_for_canaries()
    for start, name in names.items():
        _check_consumer(environment, name, optional_entries[start])
    if old_entries := already_applied.intersection(_read_ledger(environment, names["latest"])):
        environment.result.violations.append(f"start='latest' applied {len(old_entries)} events from before its start")
    for name in names.values():
        _retire_consumer(environment, name)


@contextmanager
def replay_consumer(environment: DrillEnvironment) -> Iterator[None]:
    """A full replay of a running consumer, which is killed once the replay has begun."""
    with _pause_pruning(environment):
        optional_entries = _read_committed_moves(environment).keys() - _read_outbox_entries(environment)
        name = _start_consumer(environment, "outbox", "sync")
        _check_consumer(environment, name, optional_entries)
        environment.run_until_success("replay", name, "--yes", "--no-wait")
        _wait_for_ledger_row(environment, name, "is_replay")
        for process in environment.supervisor.get_live_processes(name):
            process.kill()
    yield
    _check_consumer(environment, name, optional_entries)
    _retire_consumer(environment, name)


@contextmanager
def deploy_new_handler(environment: DrillEnvironment) -> Iterator[None]:
    """Events of a new type arrive before its handler is deployed, and then while only some processes have it."""
    early_entries = environment.write_transfer([*range(-200, -100)] * 2, event_type="Adjusted")
    environment.wait_for_canaries()
    has_handler = "SELECT count(*) FROM tailbox.processes WHERE 'Adjusted' = ANY (event_types)"
    for index, service in enumerate(environment.supervisor.get_services("consumer")):
        service.environment["DRILL_HANDLES_ADJUSTED"] = "1"
        service.process.terminate()
        wait_until(lambda: environment.fetch_value("sink", has_handler) > index, interval_seconds=0.2)  # noqa: B023
        for _ in range(10):
            environment.write_transfer(range(HOT_ACCOUNT_COUNT), event_type="Adjusted")
            time.sleep(0.1)
    yield
    environment.wait_for_entries(early_entries)


@contextmanager
def add_partitions(environment: DrillEnvironment) -> Iterator[None]:
    environment.run_until_success("repartition", "9", "--yes")
    wait_until(lambda: len(environment.pipeline.get_watermarks("account")) == 9)
    yield
