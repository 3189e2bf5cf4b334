"""The documented behaviour of managed services and old workers, reproduced on the local servers."""

import json
import re
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psycopg
import pytest
import requests

import tailbox
from lab.databases import Database
from lab.proxy import Proxy
from support import PipelineFixture, fetch_value
from tailbox.clients import postgres

BACKEND_KEY_DATA = re.compile(rb"(?<=K\0\0\0\x0c)\0...", re.DOTALL)  # the process id in that message


@pytest.mark.slow
@pytest.mark.native
def test_the_relay_and_the_reports_call_no_wal_function_without_logical_wal_as_on_aurora(stack, tmp_path):
    with closing(Database(tmp_path, stack.state)) as server:
        server.options = ("--wal_level=replica",)
        server.start()
        with closing(PipelineFixture.create_on_server(stack, server.port, tmp_path)) as pipeline:
            pipeline.outbox.execute(f"""
                DROP SCHEMA tailbox CASCADE;
                CREATE ROLE shop LOGIN PASSWORD 'pw';
                ALTER DATABASE {pipeline.name} OWNER TO shop;
                REVOKE EXECUTE ON FUNCTION pg_current_wal_lsn, pg_current_wal_insert_lsn, pg_current_wal_flush_lsn
                    FROM PUBLIC""")
            pipeline.disconnect()
            pipeline.values["TAILBOX_DATABASE_URL"] = f"postgresql://shop:pw@{pipeline.url.partition('@')[2]}"
            with pytest.raises(psycopg.errors.InsufficientPrivilege):
                pipeline.outbox.execute("SELECT pg_current_wal_insert_lsn()")
            pipeline.run_cli("migrate")
            pipeline.emit(0, 0)
            pipeline.emit_steps(9, first=1)
            assert pipeline.relay_once() == 10
            pipeline.consume()
            for command in (["doctor", "--relay"], ["audit"]):
                pipeline.run_cli(*command)
            assert {finding["level"] for finding in pipeline.run_cli_json("health")["findings"]} == {"ok", "critical"}
            assert pipeline.run_cli_json("prune", "--older-than", "0", "--yes")["deleted"]["outbox"] == 10


@pytest.mark.native
def test_register_accepts_a_proxy_that_announces_another_process_id_as_neons_does(stack, tmp_path):
    with Proxy(stack.state.ports["postgres"]) as proxy:
        proxy.rewrite = lambda data: BACKEND_KEY_DATA.sub(b"\x7f\1\2\3", data)
        with closing(PipelineFixture.create_on_server(stack, proxy.port, tmp_path)) as pipeline:
            assert postgres.is_pooled(pipeline.outbox)
            pipeline.register()
            pipeline.emit("a", 0)
            pipeline.wait_for_records(1)


@pytest.mark.parametrize("version", ["3.6.2", "7.4.0-ccs"])
def test_an_old_connect_is_refused_before_the_slot_is_created(pipeline, version):
    upstream = pipeline.values["TAILBOX_CONNECT_URL"]

    class OldVersionProxy(BaseHTTPRequestHandler):
        def do_GET(self):
            response = requests.get(upstream + self.path)
            self.send_response(response.status_code)
            self.end_headers()
            self.wfile.write(json.dumps({"version": version}).encode() if self.path == "/" else response.content)

    with ThreadingHTTPServer(("127.0.0.1", 0), OldVersionProxy) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        pipeline.values["TAILBOX_CONNECT_URL"] = f"http://127.0.0.1:{proxy.server_port}"
        with pytest.raises(tailbox.SetupError, match=f"version {version}. tailbox needs 3.7"):
            pipeline.register()
        proxy.shutdown()
    assert fetch_value(pipeline.outbox, "SELECT mode FROM tailbox.publisher") is None
    assert fetch_value(pipeline.outbox, "SELECT count(*) FROM pg_publication") == 0
