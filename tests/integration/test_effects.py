import json
import signal
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from examples import payments
from support import fetch_column, fetch_value
from tailbox import testing


class Provider(ThreadingHTTPServer):
    """A payment provider that may or may not honour idempotency keys."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Charges)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.honours_keys, self.charges, self.statuses = True, [], []


class Charges(BaseHTTPRequestHandler):
    def send_json(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def do_GET(self):
        self.send_json(200, [key for key, _ in self.server.charges])

    def do_POST(self):
        key, body = self.headers["Idempotency-Key"], json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status = self.server.statuses.pop(0) if self.server.statuses else 200
        if status != 402 and not (self.server.honours_keys and key in dict(self.server.charges)):
            self.server.charges.append((key, body))
        self.send_json(status, {})

    def log_message(self, *_):
        pass


@pytest.fixture
def provider():
    with Provider() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def read_states(pipeline):
    return fetch_column(pipeline.sink, "SELECT state FROM tailbox.effects ORDER BY seq")


def run_consumer(pipeline, provider, mode, expect=0, die_at=""):
    provider.honours_keys = mode == "keys"
    environment = {"PAYMENT_PROVIDER_URL": provider.url, "MODE": mode, "DIE_AT": die_at}
    environment["TAILBOX_KAFKA_GROUP_INSTANCE_ID"] = "only"
    pipeline.run_cli("consume", "apps.calls:consumer", "--until-idle", expect=expect, **environment)
    pipeline.sink.execute("UPDATE tailbox.effects SET due_at = now() WHERE lease IS NOT NULL")  # the leases expire


@pytest.mark.parametrize("mode", ["keys", "reconcile"])
def test_a_crash_at_any_step_charges_once(pipeline, provider, mode):
    for n, step_name in enumerate(["handler", "pending", "before_call", "after_call"]):
        pipeline.get_flag_path("died").unlink(missing_ok=True)
        pipeline.emit("a", n)
        pipeline.relay_once()
        run_consumer(pipeline, provider, mode, -signal.SIGKILL, step_name)
        assert read_states(pipeline)[n:] in {"handler": [[]], "pending": [["pending"], ["sent"]]}.get(
            step_name, [["sent"]]
        )
        run_consumer(pipeline, provider, mode)
    assert [body["n"] for _, body in provider.charges] == [0, 1, 2, 3]
    assert read_states(pipeline) == ["confirmed"] * 4


@pytest.mark.parametrize(("die_at", "verb"), [("before_call", "retry"), ("after_call", "confirm")])
def test_an_unknown_outcome_waits_visibly_for_an_operator(pipeline, provider, die_at, verb):
    pipeline.emit("a", 0)
    pipeline.emit("a", 1)
    pipeline.relay_once()
    run_consumer(pipeline, provider, "plain", -signal.SIGKILL, die_at)
    run_consumer(pipeline, provider, "plain")
    stuck, behind = pipeline.run_cli_json("effects", "list")
    assert (stuck["state"], stuck["stuck"], behind["state"]) == ("sent", True, "pending")
    assert "1 of them waiting" in pipeline.wait_for_finding("consumer", "effects")["found"]
    pipeline.run_cli("effects", verb, stuck["key"])
    run_consumer(pipeline, provider, "plain")
    assert [body["n"] for _, body in provider.charges] == [0, 1]


def test_an_error_after_the_provider_acted_is_retried_with_the_same_key(pipeline, provider):
    provider.statuses = [500, 500]
    pipeline.emit("a", 0)
    pipeline.relay_once()
    while read_states(pipeline) != ["confirmed"]:
        run_consumer(pipeline, provider, "keys")
    assert len(provider.charges) == 1 and fetch_value(pipeline.sink, "SELECT attempts FROM tailbox.effects") == 3


def test_the_payments_example(pipeline, provider, monkeypatch):
    monkeypatch.setattr(payments, "PROVIDER", provider.url)
    order = testing.event("order", 1, "OrderPlaced", {"total": "9.90"})
    pipeline.deliver(payments.consumer, order, order)
    provider.statuses = [402]
    pipeline.deliver(payments.consumer, testing.event("order", 2, "OrderPlaced", {"total": "1"}))
    assert [body for _, body in provider.charges] == [{"order": "1", "amount": "9.90"}]
    assert "declined" in pipeline.run_cli("effects", "list").stdout
