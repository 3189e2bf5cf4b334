"""The servers as plain processes on loopback."""

import os
import shutil
import signal
from collections.abc import Mapping
from pathlib import Path
from typing import Any
lazy import pwd  # missing on Windows, where `up` must still get as far as its error message

from tailbox.errors import TailboxError
from tailbox_cli.stack import definition, downloads
from tailbox_cli.stack.process import Server
from tailbox_cli.stack.progress import ProgressCallback, ignore_progress
from tailbox_cli.stack.state import State, write_private_file

_LOG4J_PROPERTIES = frozendict(
    {
        "appender.out.type": "Console",
        "appender.out.name": "out",
        "appender.out.layout.type": "PatternLayout",
        "appender.out.layout.pattern": "%d %p %c{1}: %m%n",
        "rootLogger.level": "WARN",
        "rootLogger.appenderRef.out.ref": "out",
        "logger.debezium.name": "io.debezium",
        "logger.debezium.level": "INFO",
    }
)


def _write_properties(path: Path, properties: Mapping[str, object]) -> Path:
    def escape_value(value: object) -> str:
        units = memoryview(str(value).encode("utf-16")[2:]).cast("H")
        return "".join(chr(unit) if 32 <= unit < 127 and unit != ord("\\") else f"\\u{unit:04x}" for unit in units)

    write_private_file(path, "".join(f"{name}={escape_value(value)}\n" for name, value in properties.items()))
    return path


def _build_java_command(directory: Path, main_class: str, *arguments: str | Path) -> list[str | Path]:
    log4j_file = _write_properties(directory / "log4j2.properties", _LOG4J_PROPERTIES)
    return [
        downloads.install_java() / "bin/java",
        "-Xms512m",
        "-Xmx1g",
        "-XX:+ExitOnOutOfMemoryError",
        "--enable-native-access=ALL-UNNAMED",
        "-Djava.net.preferIPv4Stack=true",
        f"-Dlog4j2.configurationFile={log4j_file.as_uri()}",
        "-cp",
        downloads.install_kafka() / "*",
        main_class,
        *arguments,
    ]


def get_unprivileged_options() -> dict[str, Any]:
    """Options for subprocess. PostgreSQL refuses to run as root."""
    if not downloads.is_root():
        return {}
    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


class Postgres(Server):
    def __init__(self, directory: Path, stack_id: str, name: str = "postgres", version: str | None = None) -> None:
        super().__init__(name, directory, signal.SIGINT)
        self._version = version
        # Root's project directory is usually closed to `nobody`.
        self.home = Path(f"/var/lib/tailbox/{stack_id}-{name}") if downloads.is_root() else directory / name
        self.data = self.home / "data"

    def get_program_path(self, name: str) -> Path:
        return downloads.install_postgres(self._version) / name

    def create_home(self) -> None:
        self.home.mkdir(mode=0o700, parents=True, exist_ok=True)
        if owner := get_unprivileged_options():
            self.home.parent.chmod(0o755)
            os.chown(self.home, owner["user"], owner["group"])

    def initialise(self, password: str) -> None:
        if self.data.exists():
            return
        self.create_home()
        temporary_directory, password_file = self.home / "initdb", self.home / "password"
        shutil.rmtree(temporary_directory, ignore_errors=True)
        password_file.write_text(password)
        password_file.chmod(0o644)  # the directory is private
        login = [f"--username={definition.SUPERUSER}", f"--pwfile={password_file}", "--auth=scram-sha-256"]
        self.run_once(
            [self.get_program_path("initdb"), "--encoding=UTF8", "--locale=C", *login, temporary_directory],
            **get_unprivileged_options(),
        )
        password_file.unlink()
        temporary_directory.rename(self.data)

    def launch(self, port: int, *options: str) -> None:
        address = [f"--port={port}", "--listen_addresses=127.0.0.1", "--unix_socket_directories="]
        command: list[str | Path] = [self.get_program_path("postgres"), "-D", self.data, *address]
        (self.data / "postgresql.conf").write_text(definition.read_postgres_conf())
        self.start([*command, *options], {"LC_ALL": "C"}, **get_unprivileged_options())

    def delete(self) -> None:
        shutil.rmtree(self.home, ignore_errors=True)


class KafkaBroker(Server):
    """A KRaft node that is both broker and controller."""

    def __init__(self, directory: Path, name: str = "kafka") -> None:
        super().__init__(name, directory)
        self._directory = directory
        self.data = directory / name

    def build_properties(self, port: int, controller_port: int) -> dict[str, str]:
        return definition.read_broker_properties() | {
            "listeners": f"INTERNAL://127.0.0.1:{port},CONTROLLER://127.0.0.1:{controller_port}",
            "advertised.listeners": f"INTERNAL://127.0.0.1:{port}",
            "controller.quorum.voters": f"1@127.0.0.1:{controller_port}",
            "log.dirs": str(self.data),
        }

    def launch(self, cluster_id: str, properties: Mapping[str, str]) -> None:
        file = _write_properties(self._directory / f"{self.name}.properties", properties)
        if not (self.data / "meta.properties").exists():
            arguments = ("format", "--cluster-id", cluster_id, "--config", file)
            self.run_once(_build_java_command(self._directory, "kafka.tools.StorageTool", *arguments))
        self.start(_build_java_command(self._directory, "kafka.Kafka", file))


class NativeStack:
    def __init__(self, directory: Path, state: State, on_progress: ProgressCallback = ignore_progress) -> None:
        self.directory = directory
        self.state = state
        self.on_progress = on_progress
        self.postgres = Postgres(directory, state.id)
        self.kafka = KafkaBroker(directory)
        self.connect = Server("connect", directory)
        self._servers = {server.name: server for server in (self.postgres, self.kafka, self.connect)}
        # Applied on top of the shared definition. In a broker override, `{}` stands for the overridden value.
        self.broker_overrides: dict[str, str] = {}
        self.worker_overrides: dict[str, str] = {}

    def start(self, service: str) -> None:
        if self._servers[service].process is None:
            {"postgres": self._start_postgres, "kafka": self._start_kafka, "connect": self._start_connect}[service]()
            self.state.save(self.directory)

    def _start_postgres(self) -> None:
        downloads.install_postgres(on_progress=self.on_progress)
        self.postgres.initialise(self.state.postgres_password)
        self.postgres.launch(self.state.claim_port("postgres"))

    def _start_kafka(self) -> None:
        downloads.install_java(self.on_progress)
        downloads.install_kafka(self.on_progress)
        properties = self.kafka.build_properties(self.state.claim_port("kafka"), self.state.claim_port("controller"))
        for name, value in self.broker_overrides.items():
            properties[name] = value.replace("{}", properties.get(name, ""))
        self.kafka.launch(self.state.cluster_id, properties)

    def _start_connect(self) -> None:
        addresses = {
            "bootstrap.servers": f"127.0.0.1:{self.state.ports['kafka']}",
            "listeners": f"http://127.0.0.1:{self.state.claim_port('connect')}",
            "plugin.path": str(downloads.install_debezium(self.on_progress)),
        }
        properties = definition.read_worker_properties() | addresses | self.worker_overrides
        file = _write_properties(self.directory / "connect.properties", properties)
        command = _build_java_command(self.directory, "org.apache.kafka.connect.cli.ConnectDistributed", file)
        self.connect.start(command, {"TAILBOX_CONNECTOR_PASSWORD": self.state.connector_password})

    def is_running(self, service: str) -> bool:
        return self._servers[service].process is not None

    def build_error(self, service: str, problem: str) -> TailboxError:
        return self._servers[service].build_error(problem)

    def stop(self, *, delete_data: bool) -> None:
        # In reverse: PostgreSQL's shutdown waits for the connector, and Connect's for Kafka.
        for server in reversed(self._servers.values()):
            server.stop(signal.SIGKILL if delete_data and server is not self.postgres else None)
        if delete_data:
            self.postgres.delete()
            shutil.rmtree(self.kafka.data, ignore_errors=True)
