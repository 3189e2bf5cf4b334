"""A cluster of three brokers, one of which dies."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from lab.brokers import start_kafka_cluster
from lab.servers import wait_until
from tailbox.clients.kafka import Brokers
from tailbox.errors import Unreachable
from tailbox.settings import BROKERS

pytestmark = [pytest.mark.native, pytest.mark.slow]


def test_a_cluster_survives_the_loss_of_a_leader(pipeline, tmp_path):
    with start_kafka_cluster(tmp_path) as cluster:
        pipeline.values[BROKERS] = cluster.bootstrap_servers
        pipeline.emit_steps(100)
        pipeline.relay_once()
        expected_watermarks, topic_name = pipeline.get_watermarks(), pipeline.get_topic_name()
        # Each client sends its admin requests to a random broker, so some of these have chosen the one that dies.
        clients = [Brokers(pipeline.settings) for _ in range(12)]

        def read_watermarks(brokers):
            with suppress(Unreachable):
                return brokers.get_watermarks(brokers.describe_topics([topic_name])[topic_name])

        def read_until_elected(brokers):
            while not election.done():
                assert read_watermarks(brokers) in (None, expected_watermarks)
                time.sleep(0.2)
            return wait_until(lambda: read_watermarks(brokers))

        with ThreadPoolExecutor(len(clients) + 1) as pool:
            assert list(pool.map(read_watermarks, clients)) == [expected_watermarks] * len(clients)
            election = pool.submit(cluster.kill_leader, topic_name)
            assert list(pool.map(read_until_elected, clients)) == [expected_watermarks] * len(clients)
            election.result()
        pipeline.emit_steps(50, first=100)
        pipeline.relay_once()
        pipeline.consume()
        pipeline.assert_once_and_in_order(150)
