"""Batching and concurrency are invisible: the result equals that of a plain transaction per event."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, suppress

import psycopg
import pytest

from lab.pipeline import Pipeline
from postgres.differential.comparison import EngineOptions, compare_runs, configure_django
from postgres.differential.scenario import (
    build_step_scenario,
    build_table_scenario,
    build_type_scenario,
    generate_scenario,
)
from postgres.differential.step import STEPS, TENANT_ROLE
from postgres.differential.tables import TRAITS
from postgres.differential.values import COLUMN_TYPES

ONE_BATCH = [EngineOptions()]
SEVERAL_BATCH_SIZES = [EngineOptions(batch_size) for batch_size in (10_000, 7, 1)]
CONCURRENT = [EngineOptions(concurrency=8), EngineOptions(concurrency=8, is_async=True)]
EVERY_MODE = [*SEVERAL_BATCH_SIZES, *CONCURRENT, EngineOptions(is_async=True), EngineOptions(3, concurrency=2)]
# Set DIFFERENTIAL_SEED_COUNT for a longer search.
SEEDS = range(int(os.environ.get("DIFFERENTIAL_SEED_COUNT", "5")))
ORMS = [None, "django", "sqlalchemy"]


def mark_slow_except(values, quick_values):
    return [pytest.param(value, marks=() if value in quick_values else pytest.mark.slow) for value in values]


@pytest.fixture(scope="module")
def assert_equivalent(postgres_stack, tmp_path_factory):
    with closing(Pipeline(postgres_stack, tmp_path_factory.mktemp("differential"))) as pipeline:
        with suppress(psycopg.errors.DuplicateObject):
            pipeline.outbox.execute(t"CREATE ROLE {TENANT_ROLE:i}")
        # Django's settings are global, so they get a process of their own.
        with ProcessPoolExecutor(
            1, multiprocessing.get_context("spawn"), configure_django, (pipeline.url,)
        ) as executor:

            def assert_equivalent(build_scenario, *arguments, engine_options, min_applied_count=0):
                call = (pipeline.url, build_scenario, arguments, engine_options)
                is_django = build_scenario(*arguments).orm == "django"
                applied_count, report = (
                    executor.submit(compare_runs, *call).result() if is_django else compare_runs(*call)
                )
                if report:
                    pytest.fail(report, pytrace=False)
                assert applied_count >= min_applied_count

            yield assert_equivalent


@pytest.mark.parametrize("column_type", mark_slow_except(COLUMN_TYPES, ["text", "numeric", "interval day", "price"]))
def test_a_queued_value_is_stored_as_insert_stores_it(assert_equivalent, column_type):
    assert_equivalent(build_type_scenario, column_type, engine_options=ONE_BATCH, min_applied_count=2)


@pytest.mark.parametrize("method", mark_slow_except(["insert", "defer_template"], ["insert"]))
@pytest.mark.parametrize("trait_name", TRAITS)
def test_queued_rows_meet_a_table_as_single_inserts_do(assert_equivalent, trait_name, method):
    assert_equivalent(build_table_scenario, trait_name, method, engine_options=ONE_BATCH, min_applied_count=15)


@pytest.mark.parametrize("step_name", STEPS)
def test_a_handler_is_unaffected_by_the_others_in_its_batch(assert_equivalent, step_name):
    assert_equivalent(build_step_scenario, step_name, engine_options=ONE_BATCH, min_applied_count=15)


@pytest.mark.slow
@pytest.mark.parametrize("step_name", [name for name, step in STEPS.items() if not step.is_order_dependent])
def test_a_handler_is_unaffected_by_those_that_run_concurrently(assert_equivalent, step_name):
    assert_equivalent(build_step_scenario, step_name, engine_options=CONCURRENT, min_applied_count=15)


@pytest.mark.parametrize("orm", ORMS)
@pytest.mark.parametrize("seed", mark_slow_except(SEEDS, [0]))
def test_generated_handlers_give_the_same_result_in_every_mode(assert_equivalent, seed, orm):
    assert_equivalent(generate_scenario, seed, orm, engine_options=EVERY_MODE)
