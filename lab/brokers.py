"""Broker faults that need more than a kill: the loss of a log's tail, and a cluster of three."""

import os
import signal
import struct
import tempfile
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from confluent_kafka import KafkaException
from confluent_kafka.admin import AdminClient, PartitionMetadata

from lab.pipeline import Pipeline
from lab.servers import restart_service, wait_until
from tailbox.errors import TailboxError
from tailbox_cli.stack.native import KafkaBroker
from tailbox_cli.stack.state import State, find_free_port

# Of a record batch: baseOffset, batchLength, then (after the epoch, magic, CRC and attributes) lastOffsetDelta.
_BATCH_HEADER = struct.Struct(">qi11xi")
_BATCH_PREFIX_BYTES = 12  # baseOffset and batchLength, which batchLength does not count


def _truncate_log(directory: Path, offset: int) -> None:
    """Remove the batch that contains `offset` and all later ones from a stopped broker's partition directory."""
    for segment in directory.glob("*.log"):
        data, byte_index = segment.read_bytes(), 0
        while byte_index + _BATCH_HEADER.size <= len(data):
            base_offset, length, last_offset_delta = _BATCH_HEADER.unpack_from(data, byte_index)
            if base_offset + last_offset_delta >= offset:
                break
            byte_index += _BATCH_PREFIX_BYTES + length
        os.truncate(segment, byte_index)
    for pattern in ("*.index", "*.timeindex", "*.snapshot"):  # the broker rebuilds them from the segments
        for file in directory.glob(pattern):
            file.unlink()


def lose_log_tail(pipeline: Pipeline, end_offsets: Mapping[int, int], aggregate_type: str = "order") -> dict[int, int]:
    """Kill the stack's broker, drop each partition's records from its offset in `end_offsets` on, and restart it.

    That is what a power cut does to a log that was not flushed. Whole batches are lost, so a partition can end
    below the requested offset. Returns every partition's end offset after the restart.
    """
    broker, topic = pipeline.stack.kafka, pipeline.get_topic_name(aggregate_type)
    broker.stop(signal.SIGKILL)
    for partition, offset in end_offsets.items():
        _truncate_log(broker.data / f"{topic}-{partition}", offset)
    restart_service(pipeline.stack, "kafka")

    def read_end_offsets() -> dict[int, int]:
        with suppress(KafkaException, TailboxError):
            return {partition: high for partition, (_, high) in enumerate(pipeline.get_watermarks(aggregate_type))}
        return {}

    return wait_until(read_end_offsets, 120, interval_seconds=0.3)


class KafkaCluster:
    """Three brokers. Topics get three replicas, and a write needs two of them."""

    def __init__(self, directory: Path) -> None:
        self.brokers = {n: KafkaBroker(Path(tempfile.mkdtemp(prefix=f"kafka-{n}-", dir=directory))) for n in (1, 2, 3)}
        self._cluster_id = State("native").cluster_id
        self._ports = {node_id: find_free_port() for node_id in self.brokers}
        self._controller_ports = {node_id: find_free_port() for node_id in self.brokers}
        self.bootstrap_servers = ",".join(f"127.0.0.1:{port}" for port in self._ports.values())

    def _launch_broker(self, node_id: int) -> None:
        broker = self.brokers[node_id]
        if broker.process is None:
            properties = broker.build_properties(self._ports[node_id], self._controller_ports[node_id]) | {
                "node.id": str(node_id),
                "controller.quorum.voters": ",".join(f"{n}@127.0.0.1:{p}" for n, p in self._controller_ports.items()),
                "default.replication.factor": "3",
                "offsets.topic.replication.factor": "3",
                "min.insync.replicas": "2",
                "broker.heartbeat.interval.ms": "500",
                "broker.session.timeout.ms": "4000",
            }
            broker.launch(self._cluster_id, properties)

    def _read_partitions(self) -> dict[tuple[str, int], PartitionMetadata] | None:
        """Every partition's metadata, or None while a running broker has not joined the cluster."""
        with suppress(KafkaException):
            metadata = AdminClient({"bootstrap.servers": self.bootstrap_servers, "log_level": 0}).list_topics(timeout=2)
            if metadata.brokers.keys() >= {node_id for node_id, broker in self.brokers.items() if broker.process}:
                return {(name, n): p for name, topic in metadata.topics.items() for n, p in topic.partitions.items()}
        return None

    def start(self) -> None:
        """Start the brokers that are down, and wait until every replica is in sync."""
        with ThreadPoolExecutor() as pool:
            list(pool.map(self._launch_broker, self.brokers))

        def is_in_sync() -> bool:
            partitions = self._read_partitions()
            return partitions is not None and all(len(p.isrs) == len(p.replicas) for p in partitions.values())

        wait_until(is_in_sync, 180, interval_seconds=0.5)

    def kill_leader(self, topic: str, partition: int = 0) -> int:
        """Kill the partition's leader, wait for the election of another, and return the killed broker's node id."""

        def find_leader() -> int:
            partitions = self._read_partitions()
            return max(partitions[topic, partition].leader, 0) if partitions else 0

        node_id = wait_until(find_leader, interval_seconds=0.3)
        self.brokers[node_id].stop(signal.SIGKILL)
        wait_until(lambda: find_leader() not in (0, node_id), 120, interval_seconds=0.3)
        return node_id

    def close(self) -> None:
        for broker in self.brokers.values():
            broker.stop(signal.SIGKILL)


@contextmanager
def start_kafka_cluster(directory: Path) -> Iterator[KafkaCluster]:
    """To use it, set a pipeline's TAILBOX_KAFKA_BOOTSTRAP_SERVERS to `bootstrap_servers` and publish with the relay."""
    cluster = KafkaCluster(directory)
    try:
        cluster.start()
        yield cluster
    finally:
        cluster.close()
