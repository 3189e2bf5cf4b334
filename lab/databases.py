"""More PostgreSQL servers: other versions, standbys and a pooler."""

import os
import shutil
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import psycopg

from lab.servers import make_unique_name, wait_until
from tailbox_cli.stack.native import Postgres, get_unprivileged_options
from tailbox_cli.stack.process import Server
from tailbox_cli.stack.state import State, find_free_port

PGBOUNCER = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")


def replace_port(url: str, port: int) -> str:
    return url.replace(f":{urlsplit(url).port}/", f":{port}/")


def wait_for_login(url: str) -> None:
    def accepts_login() -> bool:
        with suppress(psycopg.OperationalError), psycopg.connect(url, connect_timeout=3):
            return True
        return False

    wait_until(accepts_login, 120)


class Database:
    """A server with the same logins as the stack's."""

    def __init__(self, directory: Path, state: State, version: str | None = None) -> None:
        self.state = state
        self.name = make_unique_name("pg")
        self.server = Postgres(directory, state.id, self.name, version)
        self.port = find_free_port()
        self.options: tuple[str, ...] = ()

    def get_url(self, database: str = "postgres") -> str:
        return f"postgresql://postgres:{self.state.postgres_password}@127.0.0.1:{self.port}/{database}"

    def start(self) -> None:
        self.server.initialise(self.state.postgres_password)
        self.server.launch(self.port, *self.options)
        wait_for_login(self.get_url())

    def take_base_backup(self, port: int, target: Path, *options: str) -> None:
        source = f"host=127.0.0.1 port={port} user=postgres dbname=postgres application_name={self.name}"
        command = [
            self.server.get_program_path("pg_basebackup"),
            "-d",
            source,
            "-D",
            target,
            "--checkpoint=fast",
            "--no-sync",
        ]
        self.server.run_once(
            [*command, *options], env={"PGPASSWORD": self.state.postgres_password}, **get_unprivileged_options()
        )

    def start_as_standby(self, primary_port: int, *, sync_slots: bool) -> None:
        """Start as a standby, on a physical slot of its own name."""
        self.server.create_home()
        self.take_base_backup(
            primary_port, self.server.data, "--write-recovery-conf", "--create-slot", f"--slot={self.name}"
        )
        self.options += ("--hot_standby_feedback=on", f"--sync_replication_slots={'on' if sync_slots else 'off'}")
        self.start()

    def wait_for_synced_slot(self, primary: psycopg.Connection[Any]) -> None:
        def is_synced() -> bool:
            primary.execute("SELECT pg_log_standby_snapshot()")  # lets the slot's restart position move
            with psycopg.connect(self.get_url()) as standby:
                return bool(standby.execute("SELECT FROM pg_replication_slots WHERE synced AND NOT temporary").rowcount)

        wait_until(is_synced, 120, interval_seconds=0.3)

    def promote(self) -> None:
        with psycopg.connect(self.get_url(), autocommit=True) as connection:
            for setting in ("synchronized_standby_slots", "synchronous_standby_names"):
                connection.execute(t"ALTER SYSTEM RESET {setting:i}")
            connection.execute("SELECT pg_reload_conf(), pg_promote()")

    def crash(self) -> None:
        self.server.stop(signal.SIGQUIT)

    def close(self) -> None:
        self.crash()
        self.server.delete()


@contextmanager
def start_pooler(directory: Path, url: str, *, connections: int = 1) -> Iterator[int]:
    """PgBouncer in transaction mode with no prepared statements. Yields its port."""
    target, port = urlsplit(url), find_free_port()
    owner = Postgres(directory, make_unique_name("pooler"))
    owner.create_home()
    (owner.home / "users").write_text(f'"{target.username}" "{target.password}"\n')
    (owner.home / "pgbouncer.ini").write_text(
        f"[databases]\n* = host=127.0.0.1 port={target.port}\n"
        f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
        f"auth_type = scram-sha-256\nauth_file = {owner.home / 'users'}\n"
        f"pool_mode = transaction\ndefault_pool_size = {connections}\n"
        "server_reset_query = DISCARD ALL\nserver_reset_query_always = 1\n"
    )
    server = Server("pgbouncer", directory, signal.SIGKILL)
    server.start([PGBOUNCER or "pgbouncer", owner.home / "pgbouncer.ini"], **get_unprivileged_options())
    try:
        wait_for_login(replace_port(url, port))
        yield port
    finally:
        server.stop()
        owner.delete()
