import subprocess
import sys

import msgspec
import pytest

import tailbox
from batch_support import make_record
from lab.pipeline import ROOT


def handle(event, tx): ...


def generator(event, tx):
    yield


def misannotated(event: msgspec.Struct, tx): ...


@pytest.fixture
def consumer():
    return tailbox.Consumer("c", aggregates=["order"])


@pytest.mark.parametrize(
    ("function", "expected"), [(generator, "generator"), (len, "must take"), (misannotated, "Event")]
)
def test_a_function_that_cannot_be_a_handler_is_refused(consumer, function, expected):
    with pytest.raises(tailbox.SetupError, match=expected):
        consumer.on("Step")(function)


def test_the_same_handler_cannot_be_registered_twice(consumer):
    consumer.on("Step")(handle)
    with pytest.raises(tailbox.SetupError, match="already has the handler"):
        consumer.on("Step")(handle)


@pytest.mark.parametrize(
    ("argument", "expected"), [(handle, "Name the event types"), ("*", "on_any"), ("Order*", "on_any")]
)
def test_event_types_must_be_named(consumer, argument, expected):
    with pytest.raises(tailbox.SetupError, match=expected):
        consumer.on(argument)


def test_a_consumer_must_say_what_it_reads():
    with pytest.raises(tailbox.SetupError, match="say what it reads"):
        tailbox.Consumer("c")


@pytest.mark.parametrize(
    ("parameter", "value"),
    [
        ("max_attempts", 0),
        ("concurrency", 0),
        ("max_connections", "8"),
        ("batch_size", 10**6),
        ("handler_timeout", 0),
        ("retry_seconds", (5, 1)),
        ("versions", "ordered"),
        ("lifespan", 7),
    ],
)
def test_an_invalid_option_is_named_with_its_value(parameter, value):
    with pytest.raises(tailbox.SetupError) as raised:
        tailbox.Consumer("c", aggregates=["order"], **{parameter: value})
    assert f"{parameter} must be" in str(raised.value) and f"got {value!r}" in str(raised.value)


def test_a_router_passes_on_what_it_registers_before_and_after_it_is_included(consumer):
    outer, inner = tailbox.Router(), tailbox.Router()
    inner.on("Before")(handle)
    outer.include_router(inner)
    consumer.include_router(outer)
    inner.on("After")(handle)
    inner.effect("mail")(lambda call: None)
    assert consumer.registry.event_types == ["After", "Before"]
    assert consumer.registry.effects["mail"].timeout_seconds == 60


def test_on_any_does_not_stand_in_for_a_missing_schema_version(consumer):
    consumer.on("Step", schema_version=1)(handle)
    consumer.on_any(handle)
    events = [make_record("a", *fields).event for fields in (("Step", None, 1), ("Step", None, 2), ("Other",))]
    assert [handler is not None for handler in consumer.registry.find_handlers(events)] == [True, False, True]


TYPED_PROGRAM = """
import tailbox
consumer = tailbox.Consumer("c", aggregates=["order"])
@consumer.on("A")
def plain(event: tailbox.Event[int], tx: tailbox.Tx) -> None: ...
@consumer.on("B")
async def awaited(event: tailbox.Event, tx: tailbox.AsyncTx) -> None: ...
@consumer.on_batch("C")
def batch(events: list[tailbox.Event[int]], tx: tailbox.Tx) -> None: ...
@consumer.on("D")  # wrong
async def async_with_tx(event: tailbox.Event, tx: tailbox.Tx) -> None: ...
@consumer.on("E")  # wrong
def plain_with_async_tx(event: tailbox.Event, tx: tailbox.AsyncTx) -> None: ...
@consumer.on("F")  # wrong
def without_tx(event: tailbox.Event) -> None: ...
@consumer.on_batch("G")  # wrong
def without_list(event: tailbox.Event, tx: tailbox.Tx) -> None: ...
"""


@pytest.mark.slow
def test_a_type_checker_reports_exactly_the_wrong_handler_signatures(tmp_path):
    (tmp_path / "program.py").write_text(TYPED_PROGRAM)
    command = [sys.executable, "-m", "mypy", "--no-error-summary", tmp_path / "program.py"]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    reported_lines = [int(line.split(":")[1]) for line in output.splitlines() if ": error:" in line]
    assert reported_lines == [n for n, line in enumerate(TYPED_PROGRAM.splitlines(), 1) if line.endswith("# wrong")]
