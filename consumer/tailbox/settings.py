"""Settings: a flag overrides the environment, and the environment overrides ./.env."""

import functools
import logging
import os
import re
from collections.abc import Iterable, Mapping
from typing import Self
lazy import difflib

lazy import psycopg
lazy from dotenv import dotenv_values
lazy from psycopg.conninfo import conninfo_to_dict

from tailbox.errors import SetupError

log = logging.getLogger("tailbox")

DATABASE = "TAILBOX_DATABASE_URL"
CONSUMER_DATABASE = "TAILBOX_CONSUMER_DATABASE_URL"
CONNECTOR_DATABASE = "TAILBOX_CONNECTOR_DATABASE_URL"
BROKERS = "TAILBOX_KAFKA_BOOTSTRAP_SERVERS"
OAUTH_CALLBACK = "TAILBOX_KAFKA_OAUTH_CB"
CONNECT = "TAILBOX_CONNECT_URL"
NAME = "TAILBOX_NAME"
TOPIC_PREFIX = "TAILBOX_TOPIC_PREFIX"
PARTITIONS = "TAILBOX_PARTITIONS"
TEST_DATABASE = "TAILBOX_TEST_DATABASE_URL"
KAFKA_PREFIX = "TAILBOX_KAFKA_"
_PREFIX = "TAILBOX_"

KNOWN_NAMES = frozenset(
    {
        DATABASE,
        CONSUMER_DATABASE,
        CONNECTOR_DATABASE,
        BROKERS,
        OAUTH_CALLBACK,
        CONNECT,
        NAME,
        TOPIC_PREFIX,
        PARTITIONS,
        TEST_DATABASE,
        "TAILBOX_BROKER_PORT",
        "TAILBOX_CACHE_DIR",
        "TAILBOX_CONNECT_CA_FILE",
        "TAILBOX_CONNECT_PORT",
        "TAILBOX_CONNECTOR_PASSWORD",
        "TAILBOX_CONNECTOR_PASSWORD_REF",
        "TAILBOX_POSTGRES_PASSWORD",
        "TAILBOX_POSTGRES_PORT",
        "TAILBOX_RETENTION",
    }
)
# Any suffix is valid after these. librdkafka validates its own property names.
_OPEN_PREFIXES = (KAFKA_PREFIX, CONSUMER_DATABASE + "_")
_MIN_SIMILARITY = 0.7

# Kubernetes gives every pod these variables for each Service in its namespace.
_SERVICE_LINK_NAME = re.compile(r"_SERVICE_(HOST|PORT(_\w+)?)$|_PORT_\d+_(TCP|UDP|SCTP)(_PROTO|_PORT|_ADDR)?$")
_SERVICE_LINK_SCHEMES = ("tcp://", "udp://", "sctp://")


class Database:
    """Connection parameters, under the name of the setting that they came from."""

    def __init__(self, setting: str, parameters: Mapping[str, object]) -> None:
        self.setting = setting
        self.parameters = {name: str(value) for name, value in parameters.items()}

    @classmethod
    def parse(cls, setting: str, url: str) -> Self:
        # The message omits `url` and libpq's error, since either may contain the password.
        url = re.sub(r"^(?:jdbc:)?postgres(?:ql)?(?:\+\w+)?://", "postgresql://", url, flags=re.IGNORECASE)
        malformed = SetupError(
            f"{setting} is not a PostgreSQL URL. Write postgresql://USER:PASSWORD@HOST:PORT/DATABASE, "
            "and percent-encode any of @ / % ? or space in the password."
        )
        try:
            database = cls(setting, conninfo_to_dict(url))
        except psycopg.ProgrammingError, UnicodeError:
            raise malformed from None
        host, port, name = (database.parameters.get(part, "") for part in ("host", "port", "dbname"))
        if "@" in host + name or not re.fullmatch(r"[\d,]*", port):
            raise malformed
        return database

    def __repr__(self) -> str:
        host, port, name = (self.parameters.get(part, "") for part in ("host", "port", "dbname"))
        if service := self.parameters.get("service"):
            return f"service={service}" + (f"/{name}" if name else "")
        return f"{host or 'localhost'}:{port or 5432}/{name}"


def _is_service_link(name: str, value: str) -> bool:
    return bool(_SERVICE_LINK_NAME.search(name)) or (name.endswith("_PORT") and value.startswith(_SERVICE_LINK_SCHEMES))


def _find_closest_name(name: str) -> str | None:
    """Compare without the common prefix, which would make any two names look similar."""
    suffix = name.upper().removeprefix(_PREFIX)
    known_suffixes = [known.removeprefix(_PREFIX) for known in sorted(KNOWN_NAMES)]
    matches = difflib.get_close_matches(suffix, known_suffixes, n=1, cutoff=_MIN_SIMILARITY)
    # An abbreviation, which omits the first or last words.
    matches += [known for known in known_suffixes if f"_{suffix}_" in f"_{known}_"]
    return _PREFIX + matches[0] if matches else None


def _find_mistyped_names(names: Iterable[str]) -> dict[str, str]:
    """Map each unknown name that resembles a setting to that setting."""
    unknown_names = [name for name in names if name not in KNOWN_NAMES and not name.startswith(_OPEN_PREFIXES)]
    return {name: closest for name in unknown_names if (closest := _find_closest_name(name))}


@functools.cache
def _warn_once_of_mistyped_name(name: str, closest_name: str) -> None:
    log.warning("%s is not a tailbox setting, and is ignored. Did you mean %s?", name, closest_name)


class Settings:
    """The TAILBOX_* variables as typed attributes.

    Each is parsed once, on first use, so that a command fails only on a setting that it needs.
    """

    def __init__(self, values: Mapping[str, str | None]) -> None:
        self.values = {
            name: stripped
            for name, value in values.items()
            if name.upper().startswith(_PREFIX) and value and (stripped := value.strip())
            if not _is_service_link(name, stripped)
        }

    @classmethod
    def load(cls, flags: Mapping[str, str | None] | None = None) -> Self:
        """Read ./.env and the environment. `flags` whose value is not None override both."""
        try:
            file_values = dotenv_values(".env", encoding="utf-8-sig", interpolate=False)
        except UnicodeError:
            raise SetupError("./.env is not UTF-8 text. Save it as UTF-8.") from None
        except OSError as error:
            raise SetupError(f"Cannot read ./.env: {error.strerror}.") from None
        flag_values = {name: value for name, value in (flags or {}).items() if value is not None}
        settings = cls({**file_values, **os.environ, **flag_values})
        for name, closest_name in _find_mistyped_names(settings.values).items():
            _warn_once_of_mistyped_name(name, closest_name)
        return settings

    def require(self, name: str) -> str:
        """Return the raw value of `name`, or raise SetupError."""
        if name in self.values:
            return self.values[name]
        for other_name in self.values.keys() - KNOWN_NAMES:
            if _find_closest_name(other_name) == name:
                raise SetupError(f"{name} is not set, but {other_name} is. Did you mean {name}?")
        raise SetupError(
            f"{name} is not set. Put it in the environment or in ./.env, or run `tailbox up` for a local stack."
        )

    def _get_validated(self, name: str, default: str, pattern: str, requirement: str) -> str:
        value = self.values.get(name, default)
        if not re.fullmatch(pattern, value):
            raise SetupError(f"{name} must be {requirement}, got {value!r}.")
        return value

    def _parse_database(self, name: str) -> Database:
        return Database.parse(name, self.require(name))

    @functools.cached_property
    def database(self) -> Database:
        return self._parse_database(DATABASE)

    @functools.cached_property
    def connector_database(self) -> Database:
        return self._parse_database(CONNECTOR_DATABASE)

    @functools.cached_property
    def consumer_database(self) -> Database:
        is_shared = DATABASE in self.values and CONSUMER_DATABASE not in self.values
        return self._parse_database(DATABASE if is_shared else CONSUMER_DATABASE)

    @functools.cached_property
    def consumer_databases(self) -> list[Database]:
        """The consumer database, and one more for each TAILBOX_CONSUMER_DATABASE_URL_<ANYTHING>."""
        extra_names = [name for name in sorted(self.values) if name.startswith(CONSUMER_DATABASE + "_")]
        databases = [self.consumer_database, *map(self._parse_database, extra_names)]
        # Any parameter can select another database: the user is the default dbname, and a pooler may route by it.
        return list({frozendict(database.parameters): database for database in databases}.values())

    @functools.cached_property
    def name(self) -> str:
        requirement = "1 to 63 lower-case letters, digits or _, not starting with a digit (it names a slot)"
        return self._get_validated(NAME, "tailbox", r"[a-z_][a-z0-9_]{0,62}", requirement)

    @functools.cached_property
    def topic_prefix(self) -> str:
        requirement = "at most 48 letters, digits, _ or -, with dots only between them"
        return self._get_validated(TOPIC_PREFIX, "outbox.event", r"(?a)(?=.{1,48}$)[\w-]+(\.[\w-]+)*", requirement)

    @functools.cached_property
    def partitions(self) -> int:
        return int(self._get_validated(PARTITIONS, "6", r"[1-9][0-9]{0,3}", "an integer from 1 to 9999"))

    @functools.cached_property
    def kafka(self) -> Mapping[str, str]:
        """Every TAILBOX_KAFKA_X_Y as librdkafka's x.y."""
        return frozendict(
            (name.removeprefix(KAFKA_PREFIX).lower().replace("_", "."), value)
            for name, value in self.values.items()
            if name.startswith(KAFKA_PREFIX) and name != OAUTH_CALLBACK
        )
