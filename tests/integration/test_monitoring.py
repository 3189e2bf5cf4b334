import json
import os
import pty
import re
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import confluent_kafka
import pytest
import requests
import yaml

import tailbox
from lab.pipeline import ROOT, TAILBOX
from lab.servers import wait_until
from support import get_problems, write_in_background
from tailbox_cli.stack import downloads
from tailbox_cli.stack.state import find_free_port
from triage import install_consumer_outbox

PROMTOOL = shutil.which("promtool", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
ALERTS = ROOT / "monitoring/alerts.yml"
RULES = yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]

# For each alert: a series, its value while all is well, and its value when it must fire.
TRIGGERS = {
    "TailboxGap": ('tailbox_finding{name="t",stage="slot",check="gap"}', 0, 2),
    "TailboxSlotAtRisk": ('tailbox_finding{name="t",check="room"}', 0, 1),
    "TailboxNotPublishing": ('tailbox_finding{name="t",check="progress"}', 1, 2),
    "TailboxBacklogOld": ('tailbox_oldest_undelivered_seconds{name="t"}', 299, 301),
    "TailboxScheduledOverdue": ('tailbox_scheduled_overdue_seconds{name="t"}', 59, 61),
    "TailboxOrphanSlot": ('tailbox_finding{name="t",check="orphan"}', 0, 1),
    "TailboxConsumerStalled": ('tailbox_finding{name="t",check="lag",consumer="c"}', 0, 2),
    "TailboxConsumerBehind": ('tailbox_finding{name="t",check="lag",consumer="c"}', 0, 1),
    "TailboxCircuitOpen": ('tailbox_consumer_open_circuits{name="t",consumer="c"}', 0, 1),
    "TailboxEventsUnhandled": ('tailbox_finding{name="t",check="subscription",consumer="c"}', 0, 1),
    "TailboxEventsParked": ('tailbox_consumer_parked{name="t",consumer="c"}', 0, 1),
    "TailboxEffectsStuck": ('tailbox_finding{name="t",check="effects",consumer="c"}', 0, 1),
    "TailboxBlind": ('tailbox_finding{name="t",check="reachable"}', 0, 3),
}


@pytest.mark.skipif(not PROMTOOL, reason="promtool is not installed")
def test_each_alert_fires_alone_when_it_should_and_has_a_runbook_entry(tmp_path):
    def expect_firing(minute, *names):
        samples = [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in names]
        return {
            "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
            "eval_time": f"{minute}m",
            "exp_samples": samples,
        }

    cases = [
        {
            "interval": "1m",
            "input_series": [
                {"series": series, "values": f"{fine}+0x20 {bad}+0x20"},
                {"series": 'tailbox_health{name="t"}', "values": "0+0x42"},
            ],
            "promql_expr_test": [expect_firing(20), expect_firing(40, name)],
        }
        for name, (series, fine, bad) in TRIGGERS.items()
    ]
    cases.append({"interval": "1m", "input_series": [], "promql_expr_test": [expect_firing(10, "TailboxBlind")]})
    (tmp_path / "cases.yml").write_text(yaml.safe_dump({"rule_files": [str(ALERTS)], "tests": cases}))
    subprocess.run([PROMTOOL, "test", "rules", "cases.yml"], check=True)
    assert [rule["alert"] for rule in RULES] == list(TRIGGERS)
    assert re.findall(r"^## (Tailbox\w+)", (ROOT / "docs/runbook.md").read_text(), re.MULTILINE) == list(TRIGGERS)


def test_every_query_finds_real_metrics_in_a_real_prometheus(pipeline, tmp_path):
    monitor, consumer, prometheus = (f"127.0.0.1:{find_free_port()}" for _ in range(3))
    scrape = {"job_name": "t", "static_configs": [{"targets": [monitor, consumer]}]}
    (tmp_path / "prometheus.yml").write_text(
        yaml.safe_dump({"global": {"scrape_interval": "500ms"}, "scrape_configs": [scrape]})
    )
    pipeline.spawn(
        str(downloads.install_conda_package("prometheus") / "prometheus"), f"--web.listen-address={prometheus}"
    )
    pipeline.register()
    pipeline.spawn(TAILBOX, "monitor", "--listen", monitor, "--interval", "0.3")
    pipeline.start_consumer("--listen", consumer)
    pipeline.emit("bad", 0, do="fail")
    panels = json.loads((ROOT / "monitoring/dashboard.json").read_text())["panels"]
    queries = {
        t["expr"].replace("$name", pipeline.name).replace("$__rate_interval", "1m")
        for p in panels
        for t in p["targets"]
    }
    queries |= {name for rule in RULES for name in re.findall(r"tailbox_\w+", rule["expr"])}

    def run_query(expression):
        with suppress(requests.RequestException):
            return requests.get(f"http://{prometheus}/api/v1/query", {"query": expression}).json()["data"]["result"]

    with write_in_background(pipeline):
        for expression in sorted(q for q in queries if "relay" not in q):
            wait_until(lambda: run_query(expression), description=expression, interval_seconds=0.3)  # noqa: B023
        latencies = {
            r["metric"]["quantile"]: float(r["value"][1]) for r in run_query("tailbox_publication_latency_seconds")
        }
    assert 0 < latencies["0.5"] <= latencies["0.95"] <= latencies["0.99"]
    pipeline.run_cli("unregister", "--yes")
    pipeline.spawn(TAILBOX, "relay")
    for expression in (q for q in queries if "relay" in q):
        wait_until(lambda: run_query(expression), description=expression, interval_seconds=0.3)  # noqa: B023


def test_watch_draws_the_pipeline_until_interrupted(pipeline):
    pipeline.emit_steps(5)
    controller, terminal = pty.openpty()
    environment = pipeline.build_environment(TERM="xterm", COLUMNS="120")
    with subprocess.Popen(
        [TAILBOX, "health", "--watch", "--interval", "0.1"], env=environment, stdout=terminal
    ) as watching:
        os.close(terminal)
        screen = b""
        while b"published per second" not in screen:
            screen += os.read(controller, 65536)
        watching.send_signal(2)
        with suppress(OSError):
            while os.read(controller, 65536):
                pass
    os.close(controller)
    assert watching.returncode == 0 and "█".encode() in screen and b"nothing publishes" in screen


def test_a_record_that_waits_for_a_minute_is_critical_with_the_cause(pipeline):
    pipeline.values["TAILBOX_PARTITIONS"] = "1"
    pipeline.emit("a", 0)
    pipeline.relay_once()
    pipeline.consume()
    pipeline.sink.execute("UPDATE tailbox.positions SET moved_at = now() - interval '1 hour'")
    producer = pipeline.brokers.create_client(confluent_kafka.Producer)
    producer.produce(pipeline.get_topic_name(), b"{}", b"a", timestamp=int((time.time() - 90) * 1000))
    assert producer.flush(30) == 0
    report = pipeline.run_cli_json("health", expect=2)
    finding, (consumer,) = get_problems(report)["consumer", "lag"], report["consumers"]
    assert finding["level"] == "critical" and "no process is running" in finding["found"]
    assert consumer["lag"] == 1 and 90 <= consumer["stalled_seconds"] <= consumer["oldest_unapplied_seconds"] < 3600


def test_health_finds_a_mistyped_subscription_and_an_unpublished_outbox_of_a_consumer(pipeline):
    install_consumer_outbox(pipeline)
    for connection in (pipeline.outbox, pipeline.sink):
        with connection.transaction():
            tailbox.emit(connection, "orders", "a", "Step", {})
    pipeline.relay_once()
    pipeline.consume()
    problems = get_problems(pipeline.run_cli_json("health", expect=2))
    assert "orders" in problems["consumer", "subscription"]["fix"]
    assert problems["consumer", "registered"]["level"] == "critical"


def test_an_overdue_scheduled_event_is_reported_and_found(pipeline):
    with pipeline.outbox.transaction():
        event_id = tailbox.emit(pipeline.outbox, "order", "a", "Step", {}, deliver_at=datetime(2999, 1, 1, tzinfo=UTC))
    pipeline.outbox.execute("UPDATE tailbox.scheduled_events SET deliver_at = now() - interval '5 minutes'")
    assert get_problems(pipeline.run_cli_json("health"))["slot", "scheduled"]["level"] == "critical"
    assert [e["id"] for e in pipeline.run_cli_json("audit", "--event", str(event_id))["scheduled"]] == [str(event_id)]
    assert "scheduled: due" in pipeline.run_cli("audit", "--aggregate", "order/a", expect=None).stdout


def test_health_names_the_real_event_type_that_a_handler_misses(pipeline):
    with pipeline.outbox.transaction():
        tailbox.emit(pipeline.outbox, "order", "a", "Steps", {})
    pipeline.relay_once()
    pipeline.consume()
    assert "real type is Steps" in get_problems(pipeline.run_cli_json("health"))["consumer", "handler"]["found"]
