"""A consumer's Prometheus metrics."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from tailbox.consumer.stats import Stats


class ConsumerMetrics(Collector):
    def __init__(self, consumer: str, stats: Stats) -> None:
        self._consumer = consumer
        self._stats = stats

    def collect(self) -> Iterator[Metric]:
        name, stats = self._consumer, self._stats
        events = CounterMetricFamily("tailbox_events", "Events by outcome", labels=["consumer", "outcome"])
        latency = HistogramMetricFamily(
            "tailbox_effect_latency_seconds", "From an event's creation to its commit here", labels=["consumer"]
        )
        with stats.lock:
            for outcome, count in stats.outcomes.items():
                events.add_metric([name, outcome], count)
            buckets = [(str(bound), count) for bound, count in stats.latency_bucket_counts.items()]
            latency.add_metric([name], [*buckets, ("+Inf", stats.outcomes["applied"])], stats.latency_sum)
        lag = GaugeMetricFamily(
            "tailbox_partition_lag", "Unread records in assigned partitions", labels=["consumer", "topic", "partition"]
        )
        for (topic, partition), record_count in stats.partition_lags.items():
            lag.add_metric([name, topic, str(partition)], record_count)
        circuits = GaugeMetricFamily(
            "tailbox_circuit_open", "1 while an event type is parked without a call", labels=["consumer", "event_type"]
        )
        for event_type, is_open in stats.circuits.items():
            circuits.add_metric([name, event_type], is_open)
        yield from (events, latency, lag, circuits)
        for family, metric_name, description, value in (
            (CounterMetricFamily, "tailbox_retries", "Runs of parked events", stats.retry_count),
            (GaugeMetricFamily, "tailbox_parked", "Events parked now", stats.parked_count),
            (GaugeMetricFamily, "tailbox_slowed", "1 while every event of some type fails", bool(stats.circuits)),
        ):
            metric = family(metric_name, description, labels=["consumer"])
            metric.add_metric([name], value)
            yield metric
