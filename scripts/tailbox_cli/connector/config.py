"""The connector's config: the template, filled in from the settings and the user's overrides."""

import json
import re
from collections.abc import Iterable, Mapping

from tailbox.codec.records import MAX_RECORD_BYTES, ROUTER_PLACEMENT, format_topic_name
from tailbox.errors import SetupError
from tailbox.settings import CONNECTOR_DATABASE, Settings
from tailbox.storage.migrations import get_packaged_file
from tailbox.storage.publisher_state import Publisher
from tailbox_cli.connector.rest_client import is_secret_reference, mask_secrets

PASSWORD_REFERENCE = "TAILBOX_CONNECTOR_PASSWORD_REF"
ADDRESS_KEYS = ("database.hostname", "database.port", "database.dbname")

# The reason why `--set` refuses each group of keys.
_PROTECTED_KEYS = frozendict(
    {
        "it comes from the TAILBOX_* settings": (
            r"name|slot\.name|topic\.prefix|database\.(hostname|port|dbname|user|password)"
        ),
        "it could lose events": (
            r"connector\.class|tasks\.max|plugin\.name|slot\.(drop|stream|seek).*|publication\..*|skip(ped)?\..*"
            r"|(schema|table)\.(in|ex)clude\.list|errors\.tolerance|event\..*\.mode|message\.prefix\..*"
            r"|lsn\.flush\.mode|flush\.lsn\.source|offset\.mismatch\.strategy|heartbeat\..*|internal\..*"
            r"|database\.initial\.statements|producer\.override\.(acks|retries|enable\.idempotence)"
        ),
        "it could reorder events": (
            r"snapshot\.mode.*|(incremental\.snapshot|signal)\..*|producer\.override\.(max\.in\.flight|partitioner).*"
        ),
        "it would change the records or their topics": (
            r"column\..*|(key|value|header)\.converter.*|transforms.*|predicates.*|converters|post\.processors.*"
            r"|topic\.(delimiter|heartbeat\..*|naming\..*)|provide\.transaction\.metadata|message\.key\.columns"
            r"|time\.precision\.mode|(field|schema)\.name\.adjustment\.mode"
            r"|producer\.override\.(interceptor\.classes|(key|value)\.serializer)"
        ),
        "with max.batch.size=1 it delays every single record": r"poll\.dispatch\.interval\.ms",
    }
)
_CLEANUP_POLICY_KEY = re.compile(r"topic\.creation\..*\.cleanup\.policy")
_RECORD_SIZE_KEY = re.compile(r"topic\.creation\..*\.max\.message\.bytes|producer\.override\.max\.request\.size")

# libpq's parameter: the connector's key.
_CONNECTION_KEYS = frozendict(
    user="database.user",
    sslmode="database.sslmode",
    sslrootcert="database.sslrootcert",
    sslcert="database.sslcert",
    sslkey="database.sslkey",
    sslnegotiation="driver.sslNegotiation",
    channel_binding="driver.channelBinding",
    gssencmode="driver.gssEncMode",
    options="driver.options",
)
# Dropping one of these would weaken the connection or break the login.
_UNSUPPORTED_PARAMETERS = frozendict(
    sslpassword="Pass --set 'database.sslpassword=${env:NAME}' instead, so that the worker resolves it.",
    sslcrl="The JDBC driver reads no revocation list; remove it.",
    sslcrldir="The JDBC driver reads no revocation list; remove it.",
)


def build_connection_keys(settings: Settings) -> dict[str, str]:
    parameters = settings.connector_database.parameters
    if missing := [name for name in ("host", "dbname", "user") if not parameters.get(name)]:
        raise SetupError(f"{CONNECTOR_DATABASE} has no {missing[0]}. Write postgresql://USER@HOST:PORT/DATABASE.")
    for name in sorted(parameters.keys() & _UNSUPPORTED_PARAMETERS.keys()):
        raise SetupError(f"{CONNECTOR_DATABASE} cannot pass {name} to Debezium. {_UNSUPPORTED_PARAMETERS[name]}")
    # Connect would expand ${...}, and Debezium pastes the address into a JDBC URL.
    has_reference = any("${" in value for name, value in parameters.items() if name != "password")
    if has_reference or re.search(r"[?&%/+#]", parameters["host"] + parameters["dbname"]):
        raise SetupError(f"{CONNECTOR_DATABASE} has a host or name with ${{ or one of ?&%/+#, which Debezium misreads.")
    hosts = [f"[{host}]" if ":" in host else host for host in parameters["host"].split(",")]
    ports = [port or "5432" for port in parameters.get("port", "").split(",")] * len(hosts)
    # Debezium joins hostname and port with a colon, so several hosts can be passed through the two.
    hostname, _, port = ",".join(f"{host}:{port}" for host, port in zip(hosts, ports, strict=False)).rpartition(":")
    keys = dict(zip(ADDRESS_KEYS, (hostname, port, parameters["dbname"]), strict=True))
    keys |= {key: parameters[name] for name, key in _CONNECTION_KEYS.items() if name in parameters}
    if parameters.get("sslrootcert") == "system":
        # The JDBC driver would open a file of that name. This factory uses the JVM's trust store.
        del keys["database.sslrootcert"]
        if "sslcert" in parameters or parameters.get("sslmode", "verify-full") != "verify-full":
            raise SetupError(
                f"{CONNECTOR_DATABASE} has sslrootcert=system, which needs sslmode=verify-full and excludes sslcert. "
                "Give the path of the CA certificate on the workers instead."
            )
        keys |= {"database.sslfactory": "org.postgresql.ssl.DefaultJavaSSLFactory", "database.sslmode": "verify-full"}
    if len(hosts) > 1:
        keys["driver.targetServerType"] = "primary"
    return keys


def _find_protection(key: str) -> str | None:
    return next((reason for reason, pattern in _PROTECTED_KEYS.items() if re.fullmatch(pattern, key)), None)


def _validate_override(key: str, value: str) -> None:
    if reason := _find_protection(key):
        raise SetupError(f"--set cannot change {key}: {reason}.")
    if mask_secrets({key: value})[key] != value:
        raise SetupError(f"--set {key} looks like a secret. Give a reference instead, as in ${{env:NAME}}.")
    if _CLEANUP_POLICY_KEY.fullmatch(key) and value != "delete":
        raise SetupError(f"--set {key} must be delete, got {value!r}: compaction keeps only an aggregate's last event.")
    if _RECORD_SIZE_KEY.fullmatch(key) and not (value.isdecimal() and int(value) >= MAX_RECORD_BYTES):
        raise SetupError(f"--set {key} must be >= {MAX_RECORD_BYTES}, the size of the largest record, got {value!r}.")


def read_template() -> dict[str, str]:
    return dict(json.loads(get_packaged_file("connect-config/connector.json").read_text(encoding="utf-8")))


def build_config(
    settings: Settings, overrides: Mapping[str, str] = frozendict(), default_password_reference: str | None = None
) -> dict[str, str]:
    template = read_template()
    default_reference = default_password_reference or template["database.password"]
    password_reference = settings.values.get(PASSWORD_REFERENCE, default_reference)
    if not is_secret_reference(password_reference):
        raise SetupError(f"{PASSWORD_REFERENCE} must name the password, not hold it, as in {default_reference}.")
    for key, value in overrides.items():
        _validate_override(key, value)
    return {
        **template,
        **build_connection_keys(settings),
        "database.password": password_reference,
        "slot.name": settings.name,
        "publication.name": settings.name,
        "topic.prefix": f"__tailbox.{settings.topic_prefix}.{settings.name}",
        "topic.creation.default.partitions": str(settings.partitions),
        "transforms.outbox.route.topic.replacement": format_topic_name(settings.topic_prefix, "${routedByValue}"),
        "transforms.outbox.table.fields.additional.placement": ROUTER_PLACEMENT,
        **overrides,
    }


def get_stored_overrides(publisher: Publisher) -> dict[str, str]:
    """The overrides of earlier `register --set` calls. Release 0.1.0 stored only the whole config."""
    if publisher.config_overrides is not None:
        return dict(publisher.config_overrides)
    template = read_template()
    derived_keys = {*_CONNECTION_KEYS.values(), "driver.targetServerType", "topic.creation.default.partitions"}
    return {
        key: value
        for key, value in (publisher.config or {}).items()
        if template.get(key) != value and key not in derived_keys and not _find_protection(key)
    }


def merge_overrides(stored: Mapping[str, str], added: Mapping[str, str], removed: Iterable[str]) -> dict[str, str]:
    overrides = dict(stored)
    for key in dict.fromkeys(removed):
        if key in added:
            raise SetupError(f"{key} is given to both --set and --unset. Choose one.")
        if overrides.pop(key, None) is None:
            raise SetupError(f"--unset {key}: no earlier --set has that key. Set: {', '.join(stored) or 'none'}.")
    return overrides | dict(added)


def find_changed_keys(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    return sorted(key for key in old.keys() | new.keys() if old.get(key) != new.get(key))


def format_diff(old: dict[str, str], new: dict[str, str]) -> list[str]:
    """One line for each old and new value that differs, with secrets masked."""
    sides = (("-", mask_secrets(old)), ("+", mask_secrets(new)))
    return [f"{sign} {key}={side[key]}" for key in find_changed_keys(old, new) for sign, side in sides if key in side]
