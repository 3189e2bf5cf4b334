"""A consumer's stored offsets compared with what Kafka holds: lag and gaps. No I/O."""

from datetime import datetime
from uuid import UUID

import msgspec

from tailbox.clients.kafka import Topic


class PartitionOffsets(msgspec.Struct):
    number: int
    next_offset: int
    last_created_at: datetime | None = None  # of the event that was read last
    seconds_since_heartbeat: float = 0.0
    seconds_since_moved: float = 0.0
    crash_count: int = 0
    isolate_until_offset: int = 0
    last_offset: int | None = None  # of a record that was read, which had `last_event_id`
    last_event_id: UUID | None = None
    low: int = 0  # the first offset that Kafka retains
    high: int = 0  # the offset of the next record to be written

    @property
    def lag(self) -> int:
        return max(0, self.high - self.next_offset)


class TopicOffsets(msgspec.Struct):
    """One consumer on one topic."""

    name: str
    topic: Topic | None  # None if it does not exist now
    stored_id: str | None  # None if the consumer has never seen it exist
    partitions: list[PartitionOffsets]
    watermarks: list[tuple[int, int]]
    stored_gap: str | None = None  # the consumer found it, and it stays until a repair

    @property
    def lag(self) -> int:
        without_offset = self.watermarks if self.is_recreated else self.watermarks[len(self.partitions) :]
        return sum(high - low for low, high in without_offset) + sum(partition.lag for partition in self.partitions)

    @property
    def is_recreated(self) -> bool:
        return self.topic is not None and self.stored_id not in (None, self.topic.id)

    @property
    def has_new_partitions(self) -> bool:
        return self.topic is not None and self.topic.partitions > len(self.partitions)

    @property
    def gap(self) -> str | None:
        """The reason why events may be missing or out of order, if there is one."""
        if self.stored_gap or self.topic is None or self.stored_id is None:
            return self.stored_gap
        if self.is_recreated:
            return f"topic {self.name} was deleted and recreated"
        for partition in self.partitions:
            name, offset = f"{self.name} partition {partition.number}", partition.next_offset
            if offset < partition.low:
                return f"offsets {offset} to {partition.low - 1} of {name} were deleted before they were read"
            if offset > partition.high:
                return f"{name} ends at offset {partition.high}, before the stored offset {offset}"
        # With nothing unread, new partitions cannot put an aggregate's events out of order.
        if self.has_new_partitions and any(partition.lag for partition in self.partitions):
            return (
                f"topic {self.name} grew from {len(self.partitions)} to {self.topic.partitions} partitions "
                "while records were unread"
            )
        return None
