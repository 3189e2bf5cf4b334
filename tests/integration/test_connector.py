"""register, the record format and the connector's life, on the real Connect."""

import base64
import json
import signal
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psycopg
import pytest
import requests
import trustme
import yaml

import tailbox
from lab.servers import restart_service, wait_until
from support import PipelineFixture, fetch_column, fetch_value, get_problems
from tailbox_cli.connector.rest_client import Connect


def call_connect(pipeline, path="", method="GET", **options):
    return requests.request(
        method, f"{pipeline.values['TAILBOX_CONNECT_URL']}/connectors/{pipeline.name}{path}", **options
    )


def list_slot_names(pipeline):
    return fetch_column(
        pipeline.outbox, "SELECT slot_name FROM pg_replication_slots WHERE database = current_database()"
    )


def test_register_loses_no_earlier_row_hides_the_password_and_changes_nothing_twice(pipeline, stack):
    pipeline.emit_steps(30)
    assert "Would create the publication" in pipeline.run_cli("register", "--dry-run").stdout and not list_slot_names(
        pipeline
    )
    first = pipeline.run_cli("register")
    pipeline.emit_steps(30, first=30)
    pipeline.wait_for_records(60)
    pipeline.consume()
    pipeline.assert_once_and_in_order(60)
    assert fetch_value(pipeline.outbox, "SELECT failover FROM pg_replication_slots WHERE slot_name = %s", pipeline.name)
    reader = "SELECT active_pid FROM pg_replication_slots WHERE slot_name = %s"
    before = fetch_value(pipeline.outbox, reader, pipeline.name)
    assert (
        "no changes" in pipeline.run_cli("register").stdout
        and fetch_value(pipeline.outbox, reader, pipeline.name) == before
    )
    for command in ("doctor", "health"):
        assert (
            stack.state.connector_password
            not in pipeline.run_cli(command, "--json").stdout + first.stderr + call_connect(pipeline).text
        )

    call_connect(
        pipeline,
        "/config",
        "PATCH",
        json={"database.password": stack.state.connector_password, "poll.interval.ms": "77"},
    )
    assert "poll.interval.ms" in get_problems(pipeline.run_cli_json("doctor", expect=1))["connector", "drift"]["found"]
    diff = pipeline.run_cli("register").stderr
    assert "- database.password=****" in diff and "- poll.interval.ms=77" in diff
    assert stack.state.connector_password not in diff
    assert pipeline.count_records() == 60


def test_an_override_is_kept_until_it_is_unset(pipeline):
    def read_poll_interval():
        return Connect(pipeline.settings).read_connector().config["poll.interval.ms"]

    pipeline.register(**{"poll.interval.ms": "77"})
    pipeline.register()
    assert read_poll_interval() == "77"
    pipeline.run_cli("register", "--unset", "poll.interval.ms")
    assert read_poll_interval() == "60"


def test_the_connector_and_the_relay_write_the_same_bytes(pipeline):
    pipeline.values["TAILBOX_PARTITIONS"] = "7"
    pipeline.register()
    payloads = [{"q": 'a "b" \\ é 😀\n', "n": [1.50, 10**30, None, {}, []]}, "text", None, 0, [], "x" * 999_998]
    with pipeline.outbox.transaction():
        for n, payload in enumerate(payloads):
            tailbox.emit(pipeline.outbox, "order", "😀" * 255, "É" * 255, payload, version=n, schema_version=n)
        for n, time in enumerate(["00", "00.12", "00.123", "00.000001", "59.999999"]):
            pipeline.outbox.execute(
                "INSERT INTO tailbox.outbox (aggregatetype, aggregateid, type, payload, created_at, traceparent) "
                "VALUES ('order', %s, '007', '{\"b\":1,  \"a\":2.50}', %s, '00-ab-cd-01')",
                (f' "{n}" ', f"2027-01-01 10:00:{time}+05:30"),
            )
    pipeline.emit_steps(200, aggregates=200)
    pipeline.wait_for_records(211)

    def read_sorted_records():
        return sorted((m.partition(), m.offset(), m.key(), m.headers(), m.value()) for m in pipeline.read_records())

    by_connector = read_sorted_records()
    assert [json.loads(body) for _, _, key, _, body in by_connector if len(key) == 1020] == payloads
    assert pipeline.brokers.list_topic_names(pipeline.settings.topic_prefix) == [
        pipeline.get_topic_name()
    ]  # no heartbeats among the events
    pipeline.run_cli("unregister", "--yes")
    pipeline.values["TAILBOX_TOPIC_PREFIX"] += "2"
    assert pipeline.relay_once() == 211
    assert read_sorted_records() == by_connector


def test_two_services_share_the_cluster_without_meeting(pipeline, stack, tmp_path_factory):
    other = PipelineFixture(stack, tmp_path_factory.mktemp("other"))
    try:
        pipeline.register()
        assert "reads another database" in other.run_cli("register", expect=1, TAILBOX_NAME=pipeline.name).stderr
        assert (
            "reads another database"
            in other.run_cli("unregister", "--yes", expect=1, TAILBOX_NAME=pipeline.name).stderr
        )
        assert f"TAILBOX_NAME={pipeline.name}" in pipeline.run_cli("register", expect=1, TAILBOX_NAME="second").stderr
        other.register()
        for each, count in ((pipeline, 5), (other, 9)):
            each.emit_steps(count)
            each.wait_for_records(count)
            each.consume()
            each.assert_once_and_in_order(count)
    finally:
        other.close()


def test_a_blocked_slot_names_its_blocker_and_leaves_nothing_behind(pipeline, monkeypatch):
    with psycopg.connect(pipeline.url) as blocker:
        tailbox.emit(blocker, "order", "a", "Step", {"n": 0})
        with monkeypatch.context() as patch:
            patch.setattr("tailbox_cli.connector.slots.CREATE_TIMEOUT_SECONDS", 1)
            with pytest.raises(tailbox.TailboxError, match=rf"pid {blocker.info.backend_pid} \(open for"):
                pipeline.register()
        assert not list_slot_names(pipeline)
    pipeline.run_cli("register")
    assert pipeline.count_records() == 1


def test_pause_resume_restart_and_unregister(pipeline):
    pipeline.register()
    pipeline.run_cli("pause")
    pipeline.emit_steps(5)
    assert get_problems(pipeline.run_cli_json("health", expect=1))["connector", "state"]["fix"] == "tailbox resume"
    assert "tailbox resume" in pipeline.run_cli("register", expect=1).stderr and pipeline.count_records() == 0
    pipeline.run_cli("resume")
    assert pipeline.count_records() == 5
    pipeline.run_cli("restart")

    # Deleting the connector by hand orphans the slot.
    call_connect(pipeline, method="DELETE")
    wait_until(
        lambda: (
            not fetch_value(
                pipeline.outbox, "SELECT active FROM pg_replication_slots WHERE slot_name = %s", pipeline.name
            )
        )
    )
    pipeline.emit_steps(5, first=5)
    assert "retains" in get_problems(pipeline.run_cli_json("health", expect=2))["slot", "orphan"]["found"]
    assert "may be undelivered" in pipeline.run_cli("unregister", expect=1).stderr and list_slot_names(pipeline)
    assert "may be undelivered" in pipeline.run_cli("unregister", "--yes").stdout
    assert "no connector or slot" in pipeline.run_cli("unregister", "--yes").stdout
    assert (
        not list_slot_names(pipeline)
        and not fetch_value(pipeline.outbox, "SELECT count(*) FROM pg_publication")
        and call_connect(pipeline).status_code == 404
    )
    pipeline.register()
    pipeline.consume()
    pipeline.assert_once_and_in_order(10)


@pytest.mark.slow
@pytest.mark.native
def test_killing_connect_inside_one_large_copy_loses_nothing(pipeline, stack):
    pipeline.register(**{"max.batch.size": "20", "max.queue.size": "40"})
    with pipeline.outbox.cursor().copy(
        "COPY tailbox.outbox (aggregatetype, aggregateid, type, payload) FROM STDIN"
    ) as copy:
        for n in range(50_000):
            copy.write_row(("order", n % 50, "Step", f'{{"n": {n}}}'))
    pipeline.wait_for_records(1)
    connect = Connect(pipeline.settings)
    stored = connect.read_connector().offset_lsn
    wait_until(lambda: connect.read_connector().offset_lsn != stored or pipeline.count_records() > 30_000)
    stack.connect.stop(signal.SIGKILL)
    assert pipeline.run_cli_json("health")["status"] == "critical"
    restart_service(stack, "connect")
    pipeline.run_cli("restart")
    pipeline.consume()
    pipeline.assert_once_and_in_order(50_000)


@pytest.mark.slow
def test_restarts_under_long_and_short_transactions_lose_nothing(pipeline):
    pipeline.register()
    connect, n = Connect(pipeline.settings), 0
    reader = "SELECT active_pid FROM pg_replication_slots WHERE slot_name = %s"
    for round_number in range(20):
        with psycopg.connect(pipeline.url) as long:
            tailbox.emit(long, "order", f"long{round_number}", "Step", {"n": n})
            pipeline.emit_steps(9, first=n + 1)
            before = wait_until(lambda: fetch_value(pipeline.outbox, reader, pipeline.name))
            connect.restart()
            wait_until(lambda: fetch_value(pipeline.outbox, reader, pipeline.name) != before)  # noqa: B023
        n += 10
    pipeline.run_cli("resume")
    pipeline.consume()
    pipeline.assert_once_and_in_order(200)


def test_an_operator_deploys_what_is_rendered_and_commands_do_not_fight_it(pipeline, stack):
    offline = {"TAILBOX_DATABASE_URL": "", "TAILBOX_CONNECT_URL": "", "TAILBOX_KAFKA_BOOTSTRAP_SERVERS": ""}
    forms = {
        form: pipeline.run_cli("register", "--render", form, **offline).stdout for form in ("json", "strimzi", "msk")
    }
    assert not any(stack.state.connector_password in text for text in forms.values())
    strimzi = yaml.safe_load(forms["strimzi"])
    assert strimzi["apiVersion"] == "kafka.strimzi.io/v1" and "tasks.max" not in strimzi["spec"]["config"]
    assert strimzi["spec"]["config"]["database.password"].startswith("${strimzienv:")
    assert json.loads(forms["msk"])["connectorConfiguration"]["tasks.max"] == "1"

    pipeline.emit_steps(5)
    pipeline.run_cli("register", "--database-only", TAILBOX_CONNECT_URL="")
    requests.post(
        f"{pipeline.values['TAILBOX_CONNECT_URL']}/connectors", json=json.loads(forms["json"])
    ).raise_for_status()
    pipeline.emit_steps(5, first=5)
    pipeline.wait_for_records(10)
    wait_until(lambda: pipeline.run_cli_json("health", TAILBOX_CONNECT_URL="")["publisher"]["backlog"]["events"] == 0)
    pipeline.run_cli("health", TAILBOX_CONNECT_URL="")
    for command in (["pause"], ["restart"], ["register"], ["unregister", "--yes"]):
        assert "An operator owns" in pipeline.run_cli(*command, expect=1).stderr
    call_connect(pipeline, "/stop", "PUT")
    assert "spec.state: running" in pipeline.run_cli("recover", "--force").stdout
    call_connect(pipeline, "/resume", "PUT")
    pipeline.emit_steps(5, first=10)
    pipeline.wait_for_records(25)
    pipeline.consume()
    pipeline.assert_once_and_in_order(15)


def test_connect_behind_tls_and_basic_auth(pipeline, tmp_path):
    upstream = pipeline.values["TAILBOX_CONNECT_URL"]

    class AuthenticatingProxy(BaseHTTPRequestHandler):
        def forward(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, answer = 401, b""
            if self.headers["Authorization"] == "Basic " + base64.b64encode(b"ops:s3cr@t").decode():
                response = requests.request(
                    self.command, upstream + self.path, data=body, headers={"Content-Type": "application/json"}
                )
                status, answer = response.status_code, response.content
            self.send_response(status)
            self.end_headers()
            self.wfile.write(answer)

        do_GET = do_PUT = do_POST = do_DELETE = forward

    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with ThreadingHTTPServer(("127.0.0.1", 0), AuthenticatingProxy) as proxy:
        proxy.socket = context.wrap_socket(proxy.socket, server_side=True)
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        address = f"127.0.0.1:{proxy.server_port}"
        pipeline.values["TAILBOX_CONNECT_URL"] = f"https://ops:s3cr%40t@{address}"
        error = pipeline.run_cli("register", expect=1).stderr
        assert "TAILBOX_CONNECT_CA_FILE" in error and "s3cr" not in error
        pipeline.values["TAILBOX_CONNECT_CA_FILE"] = str(tmp_path / "ca.pem")
        assert (
            "refuses the login"
            in pipeline.run_cli("register", expect=1, TAILBOX_CONNECT_URL=f"https://{address}").stderr
        )
        pipeline.run_cli("register")
        pipeline.run_cli("health")
        proxy.shutdown()
