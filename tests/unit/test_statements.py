import pytest

from tailbox.consumer.writes.session_state import MAX_SUBTRANSACTIONS, UsageBudget
from tailbox.consumer.writes.statements import SavepointAction, parse_statement, split_template


@pytest.mark.parametrize(
    ("text", "is_dml", "is_read_only"),
    [
        ("SELECT 1;", True, True),
        ("/* INSERT */ (select 'delete', $a$ update $a$) -- merge", True, True),
        ("SELECT * FROM t FOR NO KEY UPDATE", True, True),
        ("WITH a AS (SELECT 1) TABLE a", True, True),
        ("WITH a AS (DELETE FROM t RETURNING *) TABLE a", True, False),
        ("INSERT INTO t VALUES (%(update)s)", True, False),
        ("SELECT 1 INTO TEMP t", False, False),
        ("SELECT 1; SELECT 2", False, True),
        ("SELECT ';'; DROP TABLE t", False, False),
        ("SET search_path = a", False, True),
        ("CALL procedure()", False, False),
    ],
)
def test_a_statement_is_classified_without_its_literals_and_comments(text, is_dml, is_read_only):
    statement = parse_statement(text)
    assert (statement.is_dml, statement.is_read_only) == (is_dml, is_read_only)


def test_names_are_folded_as_postgresql_folds_them():
    assert parse_statement('SELECT Ünit("Odd""Name", %s)').names == ('Odd"Name', "select", "Ünit")


@pytest.mark.parametrize(
    ("text", "expected_action"),
    [
        ('SAVEPOINT "s1"', SavepointAction.CREATE),
        ("release savepoint S1", SavepointAction.RELEASE),
        ("ROLLBACK WORK TO SAVEPOINT s1", SavepointAction.ROLLBACK),
    ],
)
def test_savepoint_commands_are_recognized(text, expected_action):
    statement = parse_statement(text)
    assert (statement.savepoint_commands, statement.ends_transaction) == (((expected_action, "s1"),), False)


def test_a_t_string_of_values_becomes_placeholders():
    assert split_template(t"SELECT '%', {1}, {b'a':b}") == ("SELECT '%%', %s, %b", (1, b"a"))


def test_identifiers_and_nested_sql_in_a_t_string_become_text():
    name, condition = 'a"%s', t"n = {1}"
    assert split_template(t"SELECT {name:i} WHERE {condition:q}") == ('SELECT "a""%%s" WHERE n = %s', (1,))


@pytest.mark.parametrize("template", [t"SELECT {1:l}", t"SELECT {'name':i}, {1:l}", t"SELECT {'1':q}", t"SELECT {1:i}"])
def test_a_t_string_that_psycopg_must_render_is_not_split(template):
    assert split_template(template) is None


@pytest.mark.parametrize("usage_per_call", [1, 2, 7, 25])
def test_a_steady_use_of_subtransactions_ends_the_batch_within_the_limit(usage_per_call):
    budget, used = UsageBudget(), 0
    while True:
        used += usage_per_call
        if budget.count_call() and not budget.record_usage(0, 128, used):
            break
    assert MAX_SUBTRANSACTIONS - usage_per_call <= used <= MAX_SUBTRANSACTIONS
