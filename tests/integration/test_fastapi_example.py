"""examples/fastapi_service: its own tests, and the service with its embedded relay and consumer."""

import json
import signal
import subprocess
import sys
from contextlib import suppress

import requests

from lab.pipeline import ROOT, build_clean_environment
from lab.servers import wait_until
from tailbox_cli.stack.state import find_free_port

EXAMPLE = ROOT / "examples/fastapi_service"


def test_the_examples_own_tests_pass(postgres_stack):
    environment = build_clean_environment() | {
        "TAILBOX_TEST_DATABASE_URL": postgres_stack.state.database_url("postgres")
    }
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    completed = subprocess.run(command, cwd=EXAMPLE, env=environment, capture_output=True, text=True)
    assert completed.returncode == 0, completed.stdout + completed.stderr


def test_the_service_consumes_and_emits_in_one_process(pipeline):
    pipeline.outbox.execute("DROP SCHEMA tailbox CASCADE")
    migration = pipeline.spawn(
        sys.executable, "-m", "alembic", "--config", str(EXAMPLE / "alembic.ini"), "upgrade", "head"
    )
    assert migration.wait() == 0
    port = find_free_port()
    server = pipeline.spawn(sys.executable, "-m", "uvicorn", "shop.app:app", f"--app-dir={EXAMPLE}", f"--port={port}")

    def place_order():
        with suppress(requests.ConnectionError):
            return requests.post(f"http://127.0.0.1:{port}/orders", json={"weight_kg": "2"}).json()["id"]

    order_id = wait_until(place_order)
    wait_until(lambda: pipeline.count_records("shipment"))
    assert requests.get(f"http://127.0.0.1:{port}/orders/{order_id}/shipment").json() == {"price": "6.60"}
    assert [json.loads(record.value()) for record in pipeline.read_records("shipment")] == [{"price": "6.60"}]
    server.terminate()
    assert server.wait(60) in (0, -signal.SIGTERM) and "Application shutdown complete" in pipeline.read_log(server)
