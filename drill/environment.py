"""The servers and processes of one drill run."""

import copy
import sys
import time
from collections import defaultdict
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import psycopg

from drill import bank, writer
from drill.checker import Counts
from drill.supervisor import Service, Supervisor
from lab.brokers import KafkaCluster, start_kafka_cluster
from lab.databases import Database, replace_port
from lab.pipeline import TAILBOX, Pipeline
from lab.proxy import Proxy
from lab.servers import restart_service, wait_until
from tailbox.settings import BROKERS, CONSUMER_DATABASE
from tailbox_cli.stack import local
from tailbox_cli.stack.native import NativeStack
from tailbox_cli.stack.state import find_free_port

type Side = Literal["source", "sink"]

# Short, so that prune has work to do; longer than any backup's age, as it must be in production.
RETENTION = "60s"
RECOVERY_TIMEOUT_SECONDS = 150
_CANARY_ACCOUNTS = range(-60, 0)  # enough to reach every partition


@dataclass(frozen=True)
class RunConfig:
    seed: int
    publisher: str
    broker_count: int = 1
    consumer: str = "drill.bank:consumer"

    def __str__(self) -> str:
        return f"seed {self.seed}, {self.publisher}, {'one broker' if self.broker_count == 1 else 'three brokers'}"


@dataclass
class RunResult:
    config: RunConfig
    counts: Counts = field(default_factory=Counts)
    recovery_seconds: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    healthy_wait_seconds: dict[str, float] = field(default_factory=dict)  # the longest, by fault
    violations: list[str] = field(default_factory=list)


class DrillEnvironment:
    """Both databases are reached through proxies, which stand for the network and for a failover's new address."""

    def __init__(self, stack: NativeStack, directory: Path, config: RunConfig, resources: ExitStack) -> None:
        self.stack, self.directory, self.config = stack, directory, config
        self.result = RunResult(config)
        self.cluster: KafkaCluster | None = None
        self._databases = resources.enter_context(ExitStack())  # closed last, standbys too
        if config.broker_count == 3:
            self._start_cluster(resources)
        self.source, self.sink = self.create_database(), self.create_database()
        self.source.options = ("--wal_sender_timeout=15s",)
        for database in (self.source, self.sink):
            database.start()
        self.source_proxy = resources.enter_context(Proxy(self.source.port))
        self.sink_proxy = resources.enter_context(Proxy(self.sink.port))
        self.pipeline = resources.enter_context(closing(self._create_pipeline()))
        if config.publisher == "connector":
            self.pipeline.register()
        self.supervisor = resources.enter_context(closing(Supervisor(self.pipeline)))
        self.supervisor.services += self._build_services()

    def _start_cluster(self, resources: ExitStack) -> None:
        """Use three brokers instead of the stack's, and a Connect worker on them."""
        self.cluster = resources.enter_context(start_kafka_cluster(self.directory))
        ports = {name: port for name, port in self.stack.state.ports.items() if name != "connect"}
        self.stack = NativeStack(self.directory, copy.replace(self.stack.state, ports=ports))
        if self.config.publisher == "connector":
            self.stack.worker_overrides = {"bootstrap.servers": self.cluster.bootstrap_servers} | {
                f"{topic}.storage.replication.factor": "3" for topic in ("config", "offset", "status")
            }
            resources.callback(self.stack.connect.stop)
            restart_service(self.stack, "connect")

    def _create_pipeline(self) -> Pipeline:
        pipeline = Pipeline.create_on_server(self.stack, self.source_proxy.port, self.directory, partitions=6)
        state = self.stack.state
        local.provision(copy.replace(state, ports=state.ports | {"postgres": self.sink.port}), pipeline.name)
        pipeline.values[CONSUMER_DATABASE] = replace_port(pipeline.consumer_url, self.sink_proxy.port)
        if self.cluster:
            pipeline.values[BROKERS] = self.cluster.bootstrap_servers
        pipeline.outbox.execute(writer.TABLES)
        pipeline.sink.execute(bank.TABLES)
        pipeline.disconnect()
        return pipeline

    def _build_services(self) -> list[Service]:
        write = (sys.executable, "-m", "drill.writer")
        consume = (TAILBOX, "consume", self.config.consumer)
        prune = (TAILBOX, "prune", "--older-than", RETENTION, "--ids-older-than", RETENTION, "--yes", "--json")
        return [
            *(
                Service("writer", (*write, f"{self.config.seed}/{role}", role))
                for role in ("fast", "scheduling", "slow")
            ),
            *(Service("consumer", consume, {"DRILL_HANDLER_STYLE": style}) for style in bank.CONCURRENCY_BY_STYLE),
            *(Service("relay", (TAILBOX, "relay")) for _ in range(2 if self.config.publisher == "relay" else 0)),
            Service("monitor", (TAILBOX, "monitor", "--listen", str(find_free_port()))),
            Service("prune", prune, restart_interval_seconds=5),
        ]

    def create_database(self) -> Database:
        return self._databases.enter_context(closing(Database(self.directory, self.stack.state)))

    def connect(self, side: Side) -> psycopg.Connection[Any]:
        """Connect to the server directly, bypassing the proxy."""
        name = self.pipeline.name
        url = self.source.get_url(name) if side == "source" else self.sink.get_url(f"{name}_consumer")
        return psycopg.connect(url, autocommit=True, connect_timeout=5)

    def fetch_value(self, side: Side, query: str, *parameters: object) -> Any:
        with self.connect(side) as connection:
            cursor = connection.execute(query.encode(), parameters or None)
            return cursor.fetchall()[0][0] if cursor.description else None

    def is_ready(self, pid: int) -> bool:
        """Whether the writer or consumer has installed its signal handlers."""
        return (self.directory / f"ready-{pid}").exists()

    def read_problems(self) -> set[tuple[str, str]]:
        findings = self.pipeline.run_cli_json("health")["findings"]
        return {(finding["stage"], finding["check"]) for finding in findings if finding["level"] != "ok"}

    def run_until_success(self, *arguments: str) -> None:
        """Run a command again if a cut connection interrupts it, as its error message says to."""
        errors = []

        def has_succeeded() -> bool:
            completed = self.pipeline.run_cli(*arguments, expect=None)
            errors.append(completed.stderr or completed.stdout)
            return completed.returncode == 0

        try:
            wait_until(has_succeeded, 120, interval_seconds=1)
        except TimeoutError:
            raise TimeoutError(f"`tailbox {' '.join(arguments)}` keeps failing: {errors[-1]}") from None

    def write_transfer(self, accounts: range | list[int], **options: Any) -> list[str]:
        with self.connect("source") as connection:
            return writer.write_transfer(connection, self.directory, [(account, 0) for account in accounts], **options)

    def wait_for_entries(self, entries: list[str]) -> None:
        """Wait until the main consumer has applied these entries, which must be of negative accounts."""
        query = "SELECT count(DISTINCT entry) FROM ledger WHERE account < 0 AND consumer = %s AND entry = ANY (%s)"

        def are_applied() -> bool:
            with suppress(psycopg.OperationalError):
                return self.fetch_value("sink", query, bank.MAIN_CONSUMER, entries) == len(entries)
            return False

        wait_until(are_applied, RECOVERY_TIMEOUT_SECONDS, f"{len(entries)} entries are applied", interval_seconds=0.2)

    def wait_for_canaries(self) -> float:
        """Commit an event on every partition, and return the seconds until all have been applied."""
        entries = self.write_transfer(_CANARY_ACCOUNTS)
        committed_at = time.monotonic()
        self.wait_for_entries(entries)
        return time.monotonic() - committed_at
