"""Creating Kafka clients, and querying topic metadata."""

import logging
import os
import pkgutil
import sys
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from typing import Any

import msgspec
import tenacity
from confluent_kafka import KafkaError, KafkaException, TopicCollection, TopicPartition, murmur2
from confluent_kafka.admin import AdminClient, ConfigResource, OffsetSpec, ResourceType

from tailbox.errors import SetupError, Unreachable, format_one_line
from tailbox.settings import BROKERS, OAUTH_CALLBACK, Settings

TIMEOUT_SECONDS = 5.0
# What brokers below Metadata v10 report for every topic.
_ZERO_TOPIC_ID = "AAAAAAAAAAAAAAAAAAAAAA"

_client_log = logging.getLogger("tailbox.librdkafka")
_client_log.addHandler(logging.NullHandler())


_LEADER_ERRORS = (
    KafkaError.NOT_LEADER_FOR_PARTITION,
    KafkaError.LEADER_NOT_AVAILABLE,
    KafkaError.UNKNOWN_LEADER_EPOCH,
    KafkaError.FENCED_LEADER_EPOCH,
    KafkaError.OFFSET_NOT_AVAILABLE,
    KafkaError.UNKNOWN_TOPIC_OR_PART,
)


class _LeaderUnavailableError(Unreachable):
    """Transient after a partition is created or a broker starts."""


class Topic(msgspec.Struct):
    name: str
    id: str
    partitions: int
    replicas: int


def resolve_topic_id(name: str, reported_id: str) -> str:
    """Return an id that no other topic has. Offsets are stored under it."""
    return f"name:{name}" if reported_id == _ZERO_TOPIC_ID else reported_id


def get_partition(key: bytes, partition_count: int) -> int:
    """Return the partition that the connector and the relay give `key`."""
    return murmur2(key, partition_count)


def _import_oauth_callback(reference: str) -> Callable[..., Any]:
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        callback: Callable[..., Any] = pkgutil.resolve_name(reference)
    except (ValueError, ImportError, AttributeError) as error:
        raise SetupError(
            f"{OAUTH_CALLBACK} must be an importable MODULE:FUNCTION, got {reference!r}: {error}."
        ) from None
    if not callable(callback):
        raise SetupError(f"{OAUTH_CALLBACK} must be MODULE:FUNCTION, got {reference!r}, which is not callable.")
    return callback


class Brokers:
    """One cluster: its client settings, and an admin client."""

    def __init__(self, settings: Settings, overrides: Mapping[str, Any] | None = None) -> None:
        self.config: dict[str, Any] = {**settings.kafka, **(overrides or {})}
        if "bootstrap.servers" not in self.config:
            settings.require(BROKERS)
        if "oauth_cb" not in self.config and OAUTH_CALLBACK in settings.values:
            self.config["oauth_cb"] = _import_oauth_callback(settings.values[OAUTH_CALLBACK])
        # In a list, because a callback that held `self` would keep the clients' threads alive.
        self._last_error = ["no answer"]
        self._admin = self.create_client(AdminClient)
        self._is_admin_stale = False

    @property
    def admin(self) -> AdminClient:
        if self._is_admin_stale:
            # librdkafka keeps sending admin requests to a dead broker until its next metadata refresh, in 5 minutes.
            self._admin, self._is_admin_stale = self.create_client(AdminClient), False
        self._admin.poll(0)  # runs oauth_cb if the token expired while the client was idle
        return self._admin

    def create_client[C](
        self,
        client_class: Callable[[dict[str, Any]], C],
        tuning: Mapping[str, Any] = frozendict(),
        required: Mapping[str, Any] = frozendict(),
    ) -> C:
        """The user's settings override `tuning`, but not `required`, on which the guarantees depend."""
        last_error = self._last_error

        def record_error(error: KafkaError) -> None:
            if error.code() != KafkaError._ALL_BROKERS_DOWN:
                last_error[0] = error.str()

        base = {
            "client.id": "tailbox",
            "logger": _client_log,
            "error_cb": record_error,
            "reconnect.backoff.max.ms": 1000,
            "socket.keepalive.enable": True,
        }
        try:
            return client_class({**base, **tuning, **self.config, **required})
        except KafkaException as error:
            raise SetupError(
                f"Kafka's client refuses its settings: {error.args[0].str()}. Check the TAILBOX_KAFKA_* variables."
            ) from None

    def wait_for_result[T](self, future: Future[T], *tolerated: int) -> T | None:
        """Wait for an admin request. None stands for one of the tolerated error codes."""
        try:
            return future.result()
        except KafkaException as error:
            if error.args[0].code() in tolerated:
                return None
            raise self.translate_error(error) from None
        finally:
            self._admin.poll(0)  # drains the log and error queues

    def translate_error(self, error: KafkaException) -> SetupError | Unreachable:
        self._admin.poll(0)
        cause: KafkaError = error.args[0]
        if "AUTHORIZATION_FAILED" in cause.name():
            return SetupError(f"Kafka refuses this client: {cause.str()}. Grant the ACLs in docs/production.md.")
        self._is_admin_stale |= cause.code() < 0  # a client-side error, such as a timeout
        reason = self._last_error[0] if cause.code() < 0 else cause.str()
        return (_LeaderUnavailableError if cause.code() in _LEADER_ERRORS else Unreachable)(
            f"Kafka at {self.config['bootstrap.servers']} is not available: {format_one_line(reason)}. "
            f"Check {BROKERS}, the TLS and SASL settings, and that the brokers are up."
        )

    def list_topic_names(self, prefix: str | None, timeout: float = TIMEOUT_SECONDS) -> list[str]:
        """Return the event topics under `prefix`, or all topics for None."""
        try:
            names = self.admin.list_topics(timeout=timeout).topics
        except KafkaException as error:
            raise self.translate_error(error) from None
        return sorted(name for name in names if prefix in (None, name.rpartition(".")[0]))

    def describe_topics(self, names: Iterable[str]) -> dict[str, Topic]:
        """Those of the named topics that exist."""
        if not (requested_names := sorted(set(names))):
            return {}
        futures = self.admin.describe_topics(TopicCollection(requested_names), request_timeout=TIMEOUT_SECONDS)
        topics = {}
        for name, future in futures.items():
            if description := self.wait_for_result(future, KafkaError.UNKNOWN_TOPIC_OR_PART):
                topic_id, partitions = resolve_topic_id(name, str(description.topic_id)), description.partitions
                topics[name] = Topic(name, topic_id, len(partitions), len(partitions[0].replicas))
        return topics

    def is_compacted(self, topic_name: str) -> bool:
        """False also if this client may not describe the topic's config."""
        resource = ConfigResource(ResourceType.TOPIC, topic_name)
        (future,) = self.admin.describe_configs([resource], request_timeout=TIMEOUT_SECONDS).values()
        config = self.wait_for_result(future, KafkaError.TOPIC_AUTHORIZATION_FAILED, KafkaError.UNKNOWN_TOPIC_OR_PART)
        return bool(config and "cleanup.policy" in config and "compact" in config["cleanup.policy"].value)

    def list_group_client_ids(self, group: str) -> list[str]:
        """The client.id of each member of a consumer group."""
        future = self.admin.describe_consumer_groups([group], request_timeout=TIMEOUT_SECONDS)[group]
        description = self.wait_for_result(future, KafkaError.GROUP_ID_NOT_FOUND)
        return [member.client_id for member in description.members] if description else []

    @tenacity.retry(
        retry=tenacity.retry_if_exception_type(_LeaderUnavailableError),
        stop=tenacity.stop_after_delay(TIMEOUT_SECONDS),
        wait=tenacity.wait_fixed(0.05),
        reraise=True,
    )
    def get_watermarks(self, topic: Topic) -> list[tuple[int, int]]:
        """For each partition, its first retained offset and the offset that its next record will get."""
        partitions = [TopicPartition(topic.name, number) for number in range(topic.partitions)]
        ends = []
        for spec in (OffsetSpec.earliest(), OffsetSpec.latest()):  # type: ignore[no-untyped-call]
            futures = self.admin.list_offsets(dict.fromkeys(partitions, spec), request_timeout=TIMEOUT_SECONDS)
            results: dict[int, Any] = {p.partition: self.wait_for_result(future) for p, future in futures.items()}
            ends.append([results[number].offset for number in range(topic.partitions)])
        watermarks = list(zip(*ends, strict=True))
        for number, offsets in enumerate(watermarks):
            # When one of several brokers does not answer, librdkafka reports OFFSET_INVALID and no error.
            if min(offsets) < 0:
                self._is_admin_stale = True
                raise _LeaderUnavailableError(
                    f"The leader of {topic.name} partition {number} did not answer. Check that every broker is up."
                )
        return watermarks
