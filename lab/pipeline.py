"""One outbox database, one consumer database and a topic prefix, driven as a user would."""

import copy
import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import psycopg
from confluent_kafka import TopicPartition

from lab.servers import clone_databases, make_unique_name, wait_until
from tailbox import settings as names
from tailbox.clients.kafka import Brokers
from tailbox.errors import TailboxError
from tailbox.relay.app import Relay
from tailbox.settings import Settings
from tailbox_cli.connector import registration
from tailbox_cli.connector.rest_client import Connect
from tailbox_cli.stack import local

ROOT = Path(__file__).parent.parent
TAILBOX = str(Path(sys.executable).with_name("tailbox"))


def build_clean_environment() -> dict[str, str]:
    """os.environ without the variables that could select another stack."""
    kept_names = ("TAILBOX_CACHE_DIR",)
    return {
        k: v
        for k, v in os.environ.items()
        if k in kept_names or not k.startswith(("TAILBOX_", "DJANGO_", "PG", "PYTHONDONT"))
    }


def has_uncaught_traceback(output: str) -> bool:
    """A logged failure has a traceback too, but only an uncaught exception reaches the entry point."""
    return "sys.exit(main())" in output or "in _run_module_as_main" in output


class Pipeline:
    def __init__(self, stack: local.Stack, directory: Path, *, partitions: int = 2) -> None:
        self.stack, self.directory = stack, directory
        self.name = make_unique_name("t")
        clone_databases(stack.state, self.name)
        self.values = stack.state.settings(self.name) | {
            names.NAME: self.name,
            names.TOPIC_PREFIX: f"{self.name}.event",
            names.PARTITIONS: str(partitions),
        }
        self._processes: list[subprocess.Popen[bytes]] = []
        self._connections: dict[str, psycopg.Connection[Any]] = {}
        self._brokers: Brokers | None = None

    @classmethod
    def create_on_server(cls, stack: local.Stack, postgres_port: int, directory: Path, **options: int) -> Self:
        """With the stack's Kafka and Connect, but another PostgreSQL server."""
        other = copy.copy(stack)
        other.state = copy.replace(stack.state, ports=stack.state.ports | {"postgres": postgres_port})
        return cls(other, directory, **options)

    @property
    def settings(self) -> Settings:
        return Settings(self.values)

    @property
    def url(self) -> str:
        return self.values[names.DATABASE]

    @property
    def consumer_url(self) -> str:
        return self.values[names.CONSUMER_DATABASE]

    @property
    def brokers(self) -> Brokers:
        self._brokers = self._brokers or Brokers(self.settings)
        return self._brokers

    def get_topic_name(self, aggregate_type: str = "order") -> str:
        return f"{self.settings.topic_prefix}.{aggregate_type}"

    def _get_connection(self, url: str) -> psycopg.Connection[Any]:
        if url not in self._connections or self._connections[url].closed:
            self._connections[url] = psycopg.connect(url, autocommit=True, application_name="lab")
        return self._connections[url]

    @property
    def outbox(self) -> psycopg.Connection[Any]:
        return self._get_connection(self.url)

    @property
    def sink(self) -> psycopg.Connection[Any]:
        return self._get_connection(self.consumer_url)

    def disconnect(self) -> None:
        for connection in self._connections.values():
            connection.close()

    def build_environment(self, **overrides: str) -> dict[str, str]:
        return build_clean_environment() | self.values | {"PYTHONPATH": f"{ROOT}:{ROOT / 'tests'}"} | overrides

    def run_cli(self, *arguments: str, expect: int | None = 0, **environment: str) -> subprocess.CompletedProcess[str]:
        completed = subprocess.run(
            [TAILBOX, *arguments],
            env=self.build_environment(**environment),
            cwd=self.directory,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=600,
        )
        if expect not in (None, completed.returncode) or has_uncaught_traceback(completed.stderr):
            raise AssertionError(
                f"tailbox {arguments} exited {completed.returncode}:\n{completed.stdout}\n{completed.stderr}"
            )
        return completed

    def run_cli_json(self, *arguments: str, expect: int | None = None, **environment: str) -> Any:
        return json.loads(self.run_cli(*arguments, "--json", expect=expect, **environment).stdout)

    def spawn(self, *command: str, **environment: str) -> subprocess.Popen[bytes]:
        """Start a process whose output `read_log` returns."""
        with (self.directory / f"process-{len(self._processes)}.log").open("wb") as log:
            process = subprocess.Popen(
                command, env=self.build_environment(**environment), cwd=self.directory, stdout=log, stderr=log
            )
        self._processes.append(process)
        return process

    def read_log(self, process: subprocess.Popen[bytes]) -> str:
        return (self.directory / f"process-{self._processes.index(process)}.log").read_text()

    def register(self, **overrides: str) -> None:
        registration.register(self.settings, registration.Options(overrides=overrides))

    def relay_once(self) -> int:
        return Relay(settings=self.settings).run(until_idle=True)

    def get_watermarks(self, aggregate_type: str = "order") -> list[tuple[int, int]]:
        topics = self.brokers.describe_topics([self.get_topic_name(aggregate_type)]).values()
        return [marks for topic in topics for marks in self.brokers.get_watermarks(topic)]

    def count_records(self, aggregate_type: str = "order") -> int:
        return sum(high for _, high in self.get_watermarks(aggregate_type))

    def expire_records(self, ends: dict[int, int], aggregate_type: str = "order") -> None:
        """Delete each partition's records below an offset, as retention would."""
        partitions = [TopicPartition(self.get_topic_name(aggregate_type), number, end) for number, end in ends.items()]
        for future in self.brokers.admin.delete_records(partitions).values():
            future.result()

    def close(self) -> None:
        for process in self._processes:
            process.kill()
            process.wait()
        self.disconnect()
        with psycopg.connect(self.stack.state.database_url("postgres"), autocommit=True) as admin:
            slots = "SELECT slot_name FROM pg_replication_slots WHERE database = %s"
            if admin.execute(slots, (self.name,)).rowcount and "connect" in self.stack.state.ports:
                with suppress(TailboxError):
                    Connect(Settings(self.stack.state.settings() | {names.NAME: self.name})).delete()

            def slots_are_dropped() -> bool:
                with suppress(psycopg.errors.ObjectInUse):
                    admin.execute(f"SELECT pg_drop_replication_slot(slot_name) FROM ({slots}) s", (self.name,))
                    return True
                return False

            wait_until(slots_are_dropped, 30)
            for database in (self.name, f"{self.name}_consumer"):
                admin.execute(t"DROP DATABASE IF EXISTS {database:i} WITH (FORCE)")
