"""The textbook transaction per event, the hand-batched consumer, and one that only copies."""

import sys

import psycopg

from benchmarks.contenders.batch_transaction import apply_batch, apply_order
from benchmarks.contenders.common import BATCH_SIZE, CLAIM_ONE, GROUP, ID_INDEX, URL, decode_order, read_batches


def run_textbook(connection):
    cursor = connection.cursor()
    for ((headers, key, value),) in read_batches(1):
        with connection.transaction():
            if cursor.execute(CLAIM_ONE, (GROUP, headers[ID_INDEX][1].decode())).rowcount:
                apply_order(cursor, key, decode_order(value))


def run_hand_batched(connection):
    for records in read_batches(BATCH_SIZE):
        apply_batch(connection, records)


def run_copy_only(connection):
    """Claims by COPY and writes by COPY. It handles no duplicate and no failure."""
    cursor = connection.cursor()
    for records in read_batches(5000):
        with connection.transaction():
            with cursor.copy("COPY inbox FROM STDIN") as copy:
                copy.write("".join(f"{GROUP}\t{headers[ID_INDEX][1].decode()}\n" for headers, _, _ in records))
            with cursor.copy("COPY orders FROM STDIN") as copy:
                for _, key, value in records:
                    order = decode_order(value)
                    copy.write_row((order.n, key, order.amount))


globals()[f"run_{sys.argv[1]}"](psycopg.connect(URL, autocommit=True))
