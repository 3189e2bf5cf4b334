"""The persistent state of a local stack: its kind, ports and passwords."""

import base64
import random
import secrets
import socket
import uuid
from pathlib import Path
from typing import Literal, Self

import msgspec

from tailbox import settings
from tailbox.errors import SetupError
from tailbox_cli.stack import definition

type Kind = Literal["native", "compose"]


def is_port_free(port: int) -> bool:
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        return False
    return True


def find_free_port() -> int:
    """Below the ephemeral range, where no outgoing connection can take it while its server is down."""
    return next(port for port in random.SystemRandom().sample(range(15000, 32000), 1000) if is_port_free(port))


def write_private_file(path: Path, text: str) -> None:
    temporary_path = path.with_name(path.name + ".new")
    temporary_path.touch(mode=0o600)
    temporary_path.write_text(text, encoding="utf-8")
    temporary_path.replace(path)


def _generate_password() -> str:
    return secrets.token_hex(16)


class State(msgspec.Struct):
    kind: Kind
    id: str = msgspec.field(default_factory=lambda: uuid.uuid4().hex)
    postgres_password: str = msgspec.field(default_factory=_generate_password)
    connector_password: str = msgspec.field(default_factory=_generate_password)
    ports: dict[str, int] = {}
    # The entries of .env that the stack wrote. Empty until the first start has succeeded.
    env_entries: dict[str, str] = msgspec.field(default_factory=dict, name="written")

    @classmethod
    def load(cls, directory: Path) -> Self | None:
        path = directory / "stack.json"
        try:
            return msgspec.json.decode(path.read_bytes(), type=cls) if path.exists() else None
        except msgspec.MsgspecError as error:
            raise SetupError(
                f"{path} is damaged ({error}). Restore it, or delete {directory} to create a new stack."
            ) from None

    def save(self, directory: Path) -> None:
        write_private_file(directory / "stack.json", msgspec.json.encode(self).decode())

    @staticmethod
    def delete(directory: Path) -> None:
        (directory / "stack.json").unlink(missing_ok=True)

    def claim_port(self, name: str) -> int:
        """For a server that is about to start: the port that it had, unless that is taken."""
        if name not in self.ports or not is_port_free(self.ports[name]):
            self.ports[name] = find_free_port()
        return self.ports[name]

    @property
    def cluster_id(self) -> str:
        return base64.urlsafe_b64encode(b"\0" + bytes.fromhex(self.id)[1:]).decode().rstrip("=")

    def database_url(self, name: str) -> str:
        return f"postgresql://{definition.SUPERUSER}:{self.postgres_password}@127.0.0.1:{self.ports['postgres']}/{name}"

    def settings(self, database: str = definition.OUTBOX_DATABASE) -> dict[str, str]:
        host = "postgres:5432" if self.kind == "compose" else f"127.0.0.1:{self.ports['postgres']}"
        login = f"{definition.CONNECTOR_ROLE}:{self.connector_password}"
        values = {
            settings.DATABASE: self.database_url(database),
            settings.CONSUMER_DATABASE: self.database_url(f"{database}_consumer"),
            settings.CONNECTOR_DATABASE: f"postgresql://{login}@{host}/{database}",
            settings.BROKERS: f"127.0.0.1:{self.ports['kafka']}",
        }
        if "connect" in self.ports:
            values[settings.CONNECT] = f"http://127.0.0.1:{self.ports['connect']}"
        return values
