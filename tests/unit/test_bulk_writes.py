import random

import pytest

from tailbox.consumer.writes import upserts
from tailbox.consumer.writes.catalog import ForeignKey, TableFacts
from tailbox.consumer.writes.inserts import parse_insert
from tailbox.consumer.writes.regrouping import regroup_writes

ADD = 'insert into s."T" AS b (Key, n) VALUES (%s, %s) ON CONFLICT (key) DO UPDATE SET n = b.n + EXCLUDED.n;'
TABLE = TableFacts({"key": "text", "n": "int8"}, is_unconstrained=True)


def test_an_upsert_is_recognized():
    shape = parse_insert(ADD)
    assert (shape.table, shape.columns, shape.key_columns) == ('s."T"', ("key", "n"), ("key",))
    assert shape.incremented_columns == {"n"}


@pytest.mark.parametrize(
    "statement",
    [
        "INSERT INTO t VALUES (%s, now())",
        "INSERT INTO t VALUES (%s), (%s)",
        "INSERT INTO t VALUES (%s) RETURNING 1",
        "INSERT INTO t VALUES (%s) ON CONFLICT (k) DO UPDATE SET n = %s",
        "INSERT INTO t VALUES (%s) ON CONFLICT (k) DO UPDATE SET n = (SELECT count(*) FROM t)",
        "INSERT INTO t VALUES (%s) ON CONFLICT ON CONSTRAINT c DO UPDATE SET n = 1",
        "UPDATE t SET n = %s",
    ],
)
def test_any_other_statement_is_not(statement):
    assert parse_insert(statement) is None


def test_increments_are_summed_for_each_key():
    rows = upserts.sum_increments(parse_insert(ADD), ("key", "n"), [("a", 1), ("b", 2), ("a", 3)], TABLE)
    assert list(map(tuple, rows)) == [("a", 4), ("b", 2)]


@pytest.mark.parametrize("key_count", [1, 10, 100_000])
def test_rows_are_split_in_order_into_statements_with_distinct_keys(key_count):
    rng = random.Random(key_count)
    rows = [(rng.randrange(key_count), n) for n in range(1000)]
    chunks = list(upserts.split_rows(parse_insert(ADD), ("key", "n"), rows))
    assert [row for chunk in chunks for row in chunk] == rows
    assert all(len({key for key, _ in chunk}) == len(chunk) for chunk in chunks)
    assert len(chunks) < 30 or key_count < 100


PARENT, CHILD = ("parents", "id"), ("children", "parent_id")
FOOTPRINTS = {PARENT: frozenset({1}), CHILD: frozenset({2})}
FOREIGN_KEY = ForeignKey(2, 1, ["parent_id"], ["id"])


@pytest.mark.parametrize(
    ("first_parent_id", "footprints", "expected_order"),
    [
        (0, FOOTPRINTS, [0, 2, 1, 3]),
        (1, FOOTPRINTS, [0, 1, 2, 3]),
        (0, {PARENT: frozenset({1, 9}), CHILD: frozenset({2, 9})}, [0, 1, 2, 3]),
    ],
    ids=["children follow their parents", "a child precedes its parent", "a shared sequence"],
)
def test_writes_are_regrouped_only_where_the_order_cannot_matter(first_parent_id, footprints, expected_order):
    writes = [(PARENT, (0,), 0), (CHILD, (first_parent_id,), 0), (PARENT, (1,), 1), (CHILD, (1,), 1)]
    assert regroup_writes(writes, footprints, [FOREIGN_KEY]) == [writes[index] for index in expected_order]
