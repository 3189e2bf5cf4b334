"""What the collectors read from every server at one moment. The checks take nothing else."""

import msgspec

from tailbox.storage.backfills import Backfill
from tailbox.storage.circuits import Circuit
from tailbox.storage.effects import EffectBacklog
from tailbox.storage.ignored_types import IgnoredType
from tailbox.storage.outbox import Outbox
from tailbox.storage.processes import Process
from tailbox.storage.scheduled_events import ScheduledBacklog
from tailbox.storage.slots import Slot
from tailbox_cli.connector.rest_client import Connector

_MAX_CLOCK_SKEW_SECONDS = 60


class Publication(msgspec.Struct):
    tables: list[str]
    publishes_inserts: bool
    via_root: bool
    is_filtered: bool


class Role(msgspec.Struct):
    name: str
    can_replicate: bool
    missing_grants: list[str]


class Blocker(msgspec.Struct):
    """A transaction that has written, and so delays the creation of a slot."""

    pid: int
    seconds: float | None  # None without pg_monitor


class ServerConfig(msgspec.Struct):
    """The PostgreSQL server and database. Reading it needs no privilege and no tailbox schema."""

    database: str
    user: str
    settings: dict[str, str]
    provider: str | None
    sender_count: int
    standby_count: int

    @property
    def major_version(self) -> int:
        return int(self.settings["server_version_num"]) // 10000


class ConnectorLogin(msgspec.Struct):
    user: str
    database: str | None
    role: Role | None  # None if it does not exist
    is_pooled: bool | None  # None if its address cannot be reached from here


class OutboxConfig(msgspec.Struct):
    is_partitioned: bool
    has_triggers: bool
    can_publish: bool
    publication: Publication | None
    blockers: list[Blocker]
    connector_login: ConnectorLogin | None


class TopicConfig(msgspec.Struct):
    """A setting is None if the broker does not have it, or hides it."""

    name: str | None  # None: the brokers' defaults, which a new topic gets
    replicas: int | None = None
    min_in_sync: int | None = None
    max_message_bytes: int | None = None
    retention_ms: int | None = None
    cleanup_policy: str | None = None
    allows_unclean_election: bool | None = None


class ClusterConfig(msgspec.Struct):
    broker_count: int
    topics: list[TopicConfig]
    denied_topics: list[str] = []  # this client may not describe their configs


class ExternalSlot(msgspec.Struct):
    """The slot of a connector that tailbox did not register."""

    name: str
    slots: list[Slot]  # all of the server's
    wal_bytes_per_second: float | None

    @property
    def slot(self) -> Slot | None:
        return next((slot for slot in self.slots if slot.name == self.name), None)


class PartitionProgress(msgspec.Struct):
    topic: str
    number: int
    next_offset: int
    lag: int
    seconds_since_moved: float
    seconds_since_heartbeat: float
    crash_count: int = 0
    # Of the first unread record: since its event was created, and since it reached Kafka.
    oldest_unread_seconds: float = 0.0
    seconds_since_published: float = 0.0

    @property
    def name(self) -> str:
        return f"{self.topic}/{self.number}"

    @property
    def stalled_seconds(self) -> float:
        """How long a record has waited at this offset. A partition that was merely idle until now has not stalled."""
        if self.seconds_since_published < -_MAX_CLOCK_SKEW_SECONDS:
            return self.seconds_since_moved
        return max(0, min(self.seconds_since_moved, self.seconds_since_published))


class ConsumerSnapshot(msgspec.Struct):
    """Counts stop at COUNT_LIMIT."""

    name: str
    database: str
    topics: list[str]
    processes: list[Process] = []
    circuits: dict[str, Circuit] = {}  # by event type
    event_types: list[str] = []  # that it has handlers for
    ignored_types: list[IgnoredType] = []
    backfill: Backfill | None = None  # while there is one, offsets do not move
    parked_count: int = 0
    late_count: int = 0  # they are among the parked ones
    oldest_parked_seconds: float = 0.0
    blocked_aggregate_count: int = 0
    stuck_aggregate_count: int = 0  # no retry is scheduled
    effects: list[EffectBacklog] = []
    partitions: list[PartitionProgress] | None = None  # None without Kafka
    gap: str | None = None
    absent_topics: list[str] = []  # they have never existed

    @property
    def lag(self) -> int | None:
        return None if self.partitions is None else sum(partition.lag for partition in self.partitions)

    @property
    def stalled_seconds(self) -> float | None:
        if self.backfill:
            return self.backfill.seconds_since_moved
        if self.partitions is None:
            return None
        return max((partition.stalled_seconds for partition in self.partitions if partition.lag), default=0.0)

    @property
    def oldest_unapplied_seconds(self) -> float:
        return max([self.oldest_parked_seconds, *(p.oldest_unread_seconds for p in self.partitions or ())])

    @property
    def backfill_remaining_count(self) -> int:
        return self.backfill.record_count - self.backfill.next_index if self.backfill else 0

    @property
    def stuck_effect_count(self) -> int:
        return sum(effect.stuck_count for effect in self.effects)

    @property
    def oldest_effect_seconds(self) -> float:
        return max((effect.oldest_seconds for effect in self.effects), default=0.0)


class CollectionError(msgspec.Struct):
    stage: str
    message: str


class PipelineSnapshot(msgspec.Struct):
    name: str
    topic_prefix: str
    has_connect_api: bool
    outbox: Outbox | None = None
    connector: Connector | None = None
    record_counts: dict[str, int] | None = None  # ever written, by topic; None without Kafka
    scheduled: ScheduledBacklog | None = None
    recent_event_types: list[str] = []  # of the outbox's newest rows
    consumers: list[ConsumerSnapshot] = []
    unpublished_outboxes: list[str] = []  # the addresses of consumers' databases that have one
    errors: list[CollectionError] = []
    external_slot: ExternalSlot | None = None
    # Collected only for `doctor` and external connectors.
    server: ServerConfig | None = None
    outbox_config: OutboxConfig | None = None
    debezium_version: str | None = None
    cluster: ClusterConfig | None = None

    @property
    def slot(self) -> Slot | None:
        source = self.outbox or self.external_slot
        return source.slot if source else None

    def has_error(self, stage: str) -> bool:
        return any(error.stage == stage for error in self.errors)

    @property
    def is_connector_known(self) -> bool:
        """Whether `connector` is Connect's answer, so that None means that it does not exist."""
        return self.has_connect_api and not self.has_error("connector")
