"""Publication latency: from a row's creation to its record's arrival here, on a sample of the newest records."""

import statistics
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

import confluent_kafka
from confluent_kafka import OFFSET_END, KafkaException, TopicPartition

from tailbox.clients.kafka import Brokers
from tailbox.clients.scanning import create_reader, get_creation_time
from tailbox.errors import TailboxError
from tailbox.settings import Settings

_ROUND_SECONDS = 3
_SAMPLES_PER_ROUND = 500


class LatencySampler:
    def __init__(self, settings: Settings, window_seconds: float) -> None:
        self._settings = settings
        self._window_seconds = window_seconds
        self._stop_requested = threading.Event()
        self._samples: deque[tuple[float, float]] = deque(maxlen=20_000)  # arrival time and latency

    def get_quantiles(self) -> dict[str, float]:
        """Empty if no record arrived within the window."""
        since = time.time() - self._window_seconds
        latencies = [latency for arrived_at, latency in self._samples.copy() if arrived_at > since]
        if not latencies:
            return {}
        percentiles = statistics.quantiles(latencies, n=100, method="inclusive")
        return {"0.5": percentiles[49], "0.95": percentiles[94], "0.99": percentiles[98]}

    @contextmanager
    def run_in_background(self) -> Iterator[None]:
        thread = threading.Thread(target=self._run, name="tailbox-latency", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._stop_requested.set()
            thread.join()

    def _run(self) -> None:
        # The health report names any error of Kafka or its settings.
        with suppress(TailboxError):
            brokers = Brokers(self._settings)
            with closing(create_reader(brokers, self._settings.topic_prefix)) as client:
                while not self._stop_requested.is_set():
                    deadline = time.monotonic() + _ROUND_SECONDS
                    with suppress(TailboxError, KafkaException):
                        self._sample_round(brokers, client, deadline)
                    self._stop_requested.wait(deadline - time.monotonic())

    def _sample_round(self, brokers: Brokers, client: confluent_kafka.Consumer, deadline: float) -> None:
        topics = brokers.describe_topics(brokers.list_topic_names(self._settings.topic_prefix)).values()
        client.assign([TopicPartition(t.name, number, OFFSET_END) for t in topics for number in range(t.partitions)])
        sample_count = 0
        while sample_count < _SAMPLES_PER_ROUND and time.monotonic() < deadline and not self._stop_requested.is_set():
            if (message := client.poll(0.2)) is not None and (created_at := get_creation_time(message)):
                now = time.time()
                self._samples.append((now, now - created_at))
                sample_count += 1
        client.unassign()
