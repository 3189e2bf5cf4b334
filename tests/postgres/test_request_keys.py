import hashlib
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import psycopg
import pydantic
import pytest

import tailbox
from tailbox import testing

SET_REQUEST_PROGRAM = """
import os, psycopg, pydantic, tailbox

class Request(pydantic.BaseModel):
    tags: set[str]

with psycopg.connect(os.environ["TAILBOX_DATABASE_URL"]) as connection:
    print(tailbox.once(connection, "key", Request(tags=set("abcdefgh")), lambda: os.environ["PYTHONHASHSEED"]))
"""


class Request(pydantic.BaseModel):
    total: Decimal = Decimal("1.50")
    sizes: set[int] | None = None
    password: pydantic.SecretStr = pydantic.SecretStr("s3cret")


def test_concurrent_repeats_of_a_request_run_its_command_once(pipeline):
    start = threading.Barrier(8)

    def place_order(request, fail=False):
        with psycopg.connect(pipeline.url) as connection:

            def command():
                reply = {"event": tailbox.emit(connection, "order", 1, "Placed", request)}
                return 1 / 0 if fail else reply

            return tailbox.once(connection, "request-1", request, command)

    with pytest.raises(ZeroDivisionError):
        place_order({"a": 1, "b": 2}, fail=True)
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda _: (start.wait(), place_order({"a": 1, "b": 2}))[1], range(8)))
    replies.append(place_order({"b": 2, "a": 1}))
    assert replies == [{"event": str(testing.assert_emitted(pipeline.outbox, "Placed").id)}] * 9
    with pytest.raises(tailbox.RequestConflict, match="different input"):
        place_order({"a": 2})


def test_a_failed_command_that_was_committed_anyway_is_not_run_again(pipeline):
    with pipeline.outbox.transaction(), pytest.raises(ZeroDivisionError):
        tailbox.once(pipeline.outbox, "k", {}, lambda: 1 / 0)
    with pipeline.outbox.transaction(), pytest.raises(tailbox.RequestConflict, match="failed"):
        tailbox.once(pipeline.outbox, "k", {}, lambda: 1)


def test_a_request_with_a_set_matches_in_another_process(pipeline):
    command = [sys.executable, "-c", SET_REQUEST_PROGRAM]
    replies = [subprocess.check_output(command, env=pipeline.build_environment(PYTHONHASHSEED=seed)) for seed in "12"]
    assert replies == [b"1\n", b"1\n"]


@pytest.mark.parametrize(
    ("request_value", "released_form"),
    [
        ({"b": [1, None], "a": "é"}, '{"a":"é","b":[1,null]}'),
        (Request(), '{"password":"**********","sizes":null,"total":"1.50"}'),
        (Request(sizes={8, 1}), '{"password":"**********","sizes":[8,1],"total":"1.50"}'),
    ],
)
def test_a_reply_stored_by_version_0_1_still_matches(pipeline, request_value, released_form):
    fingerprint = hashlib.sha256(released_form.encode()).digest()
    pipeline.outbox.execute("INSERT INTO tailbox.requests VALUES ('key', %s, '7')", (fingerprint,))
    with pipeline.outbox.transaction():
        assert tailbox.once(pipeline.outbox, "key", request_value, lambda: 8) == 7


def test_the_reply_is_decoded_as_reply_type(pipeline):
    with pipeline.outbox.transaction():
        assert tailbox.once(pipeline.outbox, "key", {}, lambda: ["1.5"], reply_type=list[Decimal]) == [Decimal("1.5")]
