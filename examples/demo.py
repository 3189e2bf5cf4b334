"""`make demo`: orders go from PostgreSQL through Debezium and Kafka into a second database, exactly once."""

import secrets
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from pathlib import Path
from typing import Any

import confluent_kafka
import psycopg
from dotenv import dotenv_values

from examples import shop
from tailbox.clients.kafka import Brokers
from tailbox.clients.waiting import poll_until
from tailbox.codec.records import ROW_AS_RECORD, build_record
from tailbox.settings import CONSUMER_DATABASE, DATABASE, Settings

ORDER_COUNT = 10_000
PRICE = Decimal("149.99")
CONSUMER_LOG = Path(".tailbox/demo-consumer.log")


class Demo:
    def __init__(self) -> None:
        # Only the local stack's own settings, whatever the environment points at.
        self.settings = Settings(dotenv_values(".env"))
        self.checkout = psycopg.connect(self.settings.require(DATABASE), autocommit=True)
        self.fulfilment = psycopg.connect(self.settings.require(CONSUMER_DATABASE), autocommit=True)
        self.checkout.execute(shop.CHECKOUT_TABLES)
        self.fulfilment.execute(shop.FULFILMENT_TABLES)
        self.run_id = secrets.token_hex(4)
        self.start_consumer()

    def start_command(self, *arguments: str, **options: Any) -> subprocess.Popen[bytes]:
        command = [sys.executable, "-m", "tailbox_cli", *arguments]
        return subprocess.Popen(command, env=self.settings.values, **options)

    def start_consumer(self) -> None:
        with CONSUMER_LOG.open("ab") as log:
            self.consumer = self.start_command("consume", "examples.shop:fulfilment", stderr=log)

    def stop_consumer(self) -> None:
        self.consumer.terminate()
        self.consumer.wait()

    def fetch_value(self, connection: psycopg.Connection, query: str) -> Any:
        return connection.execute(query.encode(), {"run": self.run_id}).fetchall()[0][0]

    def count_shipments(self) -> int:
        return int(self.fetch_value(self.fulfilment, "SELECT count(*) FROM demo_shipments WHERE run = %(run)s"))

    def wait_for(self, description: str, condition: Callable[[], object]) -> None:
        if not poll_until(condition, 120, 0.02):
            sys.exit(f"Timed out waiting for {description}. See `.venv/bin/tailbox health` and {CONSUMER_LOG}.")

    def check_counts(self, expected_count: int) -> None:
        """Wait for the shipments, print the counts, and fail if they differ from `expected_count`."""
        self.wait_for("the shipments", lambda: self.count_shipments() >= expected_count)
        counts = {
            "orders": self.fetch_value(self.checkout, "SELECT count(*) FROM demo_orders WHERE run = %(run)s"),
            "events": self.fetch_value(
                self.checkout, "SELECT count(*) FROM tailbox.outbox WHERE payload ->> 'run' = %(run)s"
            ),
            "shipments": self.count_shipments(),
            "distinct": self.fetch_value(
                self.fulfilment, "SELECT count(DISTINCT order_id) FROM demo_shipments WHERE run = %(run)s"
            ),
        }
        print("   " + ", ".join(f"{name} {count:,}" for name, count in counts.items()))
        if set(counts.values()) != {expected_count}:
            sys.exit(f"Each of those should be {expected_count:,}.")

    def place_orders(self, count: int) -> None:
        with psycopg.connect(self.settings.require(DATABASE), autocommit=True) as connection:
            for _ in range(count):
                shop.place_order(connection, self.run_id, PRICE)

    def produce_duplicates(self) -> None:
        query = f"SELECT {ROW_AS_RECORD} FROM tailbox.outbox o WHERE payload ->> 'run' = %s"
        record = build_record(
            self.settings.topic_prefix, self.checkout.execute(query.encode(), (self.run_id,)).fetchall()[0]
        )
        offset_query = "SELECT sum(next_offset) FROM tailbox.positions WHERE consumer = 'demo_fulfilment'"
        initial_offset = self.fetch_value(self.fulfilment, offset_query)
        producer = Brokers(self.settings).create_client(confluent_kafka.Producer, {"partitioner": "murmur2_random"})
        for _ in range(3):
            producer.produce(record.topic, record.value, record.key, headers=list(record.headers or ()))
        producer.flush(30)
        self.wait_for("the duplicates", lambda: self.fetch_value(self.fulfilment, offset_query) >= initial_offset + 3)
        print(f"   the consumer read {self.fetch_value(self.fulfilment, offset_query) - initial_offset} more records")

    def measure_latencies(self, count: int) -> list[float]:
        query = f"""
            SELECT percentile_cont(ARRAY[0.5, 0.99]) WITHIN GROUP (ORDER BY extract(epoch FROM shipped_at - ordered_at))
            FROM (SELECT * FROM demo_shipments WHERE run = %(run)s ORDER BY ordered_at DESC LIMIT {count}) latest
        """
        return [1000 * seconds for seconds in self.fetch_value(self.fulfilment, query)]


def run_demo(demo: Demo) -> None:
    print("\n1. An order and its event commit together, and the other database ships it.")
    demo.place_orders(1)
    demo.check_counts(1)

    print("2. A rollback leaves no order and no event.")
    with demo.checkout.transaction():
        shop.place_order(demo.checkout, demo.run_id, PRICE)
        raise psycopg.Rollback
    demo.check_counts(1)

    print("3. Kafka delivers the first record three more times. It is applied once.")
    demo.produce_duplicates()
    demo.check_counts(1)

    print(f"4. {ORDER_COUNT:,} orders, one transaction each, and the consumer is killed on the way.")
    started_at = time.monotonic()
    with ThreadPoolExecutor() as pool:
        writing = pool.submit(demo.place_orders, ORDER_COUNT)
        demo.wait_for("the load", lambda: demo.count_shipments() > ORDER_COUNT // 4)
        demo.consumer.kill()
        demo.consumer.wait()
        print(f"   SIGKILL at {demo.count_shipments():,} shipments; starting it again")
        demo.start_consumer()
        writing.result()
    demo.wait_for("the shipments", lambda: demo.count_shipments() > ORDER_COUNT)
    seconds = time.monotonic() - started_at
    demo.check_counts(1 + ORDER_COUNT)

    print("5. 200 more at a steady pace, to measure latency.")
    for _ in range(200):
        shop.place_order(demo.checkout, demo.run_id, PRICE)
        time.sleep(0.01)
    demo.check_counts(201 + ORDER_COUNT)
    median, p99 = demo.measure_latencies(200)

    print("\n$ tailbox health", flush=True)
    demo.start_command("health").wait()
    print(f"\nRate: {ORDER_COUNT / seconds:,.0f} orders/s end to end, with one writer and the restart included.")
    print(f"Latency from emit to the shipment's row: p50 {median:.0f} ms, p99 {p99:.0f} ms.")
    print(
        "\nNext:\n"
        "  .venv/bin/tailbox audit            account for every event\n"
        "  .venv/bin/tailbox health --watch   watch the pipeline\n"
        "  less examples/shop.py              the code that just ran\n"
        "  make down                          stop the servers\n"
        "\nTo see all this in a browser, run `.venv/bin/tailbox console` and open the URL that it prints."
    )


if __name__ == "__main__":
    demo = Demo()
    try:
        run_demo(demo)
    finally:
        demo.stop_consumer()
