"""The ACL table of docs/production.md, against a broker with an authorizer."""

import json
import re
from contextlib import closing

import pytest
from confluent_kafka.admin import AclBinding, AclOperation, AclPermissionType, ResourcePatternType, ResourceType

from lab.pipeline import ROOT
from lab.servers import start_temporary_stack
from support import PipelineFixture
from tailbox_cli.stack.state import find_free_port

LOGIN_MODULE = "org.apache.kafka.common.security.plain.PlainLoginModule required"


def read_acl_table():
    """Each grant as (principal, resource type, name, operations)."""
    section = (ROOT / "docs/production.md").read_text().partition("## Kafka ACLs")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| (\w+)[^|]* \| (topic|group)s? ([^|]+) \| ([^|]+) \|$", section, re.MULTILINE)
    return [
        (principal, kind, name, operations.split(", "))
        for principal, kind, names, operations in rows
        for name in re.findall("`(.+?)`", names)
    ]


def build_bindings(principal, kind, name, operations, prefix):
    pattern_type = ResourcePatternType.PREFIXED if name.endswith(".") else ResourcePatternType.LITERAL
    resource = (ResourceType[kind.upper()], name.replace("PREFIX", prefix), pattern_type)
    return [
        AclBinding(*resource, f"User:{principal}", "*", AclOperation[operation], AclPermissionType.ALLOW)
        for operation in (re.sub("(?<=.)([A-Z])", r"_\1", operation).upper() for operation in operations)
    ]


@pytest.mark.slow
@pytest.mark.native
def test_each_principal_works_with_exactly_its_documented_acls(tmp_path):
    grants, port = read_acl_table(), find_free_port()
    principals = {principal for principal, *_ in grants} | {"stranger"}

    def configure_authorizer(stack):
        users = " ".join(f'user_{principal}="pw"' for principal in principals)
        stack.broker_overrides = {
            "listeners": f"{{}},USERS://127.0.0.1:{port}",
            "advertised.listeners": f"{{}},USERS://127.0.0.1:{port}",
            "listener.security.protocol.map": "{},USERS:SASL_PLAINTEXT",
            "listener.name.users.sasl.enabled.mechanisms": "PLAIN",
            "listener.name.users.plain.sasl.jaas.config": f"{LOGIN_MODULE} {users};",
            "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
            "super.users": "User:ANONYMOUS",
        }
        login = {
            "bootstrap.servers": f"127.0.0.1:{port}",
            "security.protocol": "SASL_PLAINTEXT",
            "sasl.mechanism": "PLAIN",
            "sasl.jaas.config": f'{LOGIN_MODULE} username="connector" password="pw";',
        }
        stack.worker_overrides = {f"{client}.{key}": login[key] for client in ("producer", "admin") for key in login}

    def run_as(principal, *arguments, expect=0):
        login = {
            "TAILBOX_KAFKA_BOOTSTRAP_SERVERS": f"127.0.0.1:{port}",
            "TAILBOX_KAFKA_SECURITY_PROTOCOL": "SASL_PLAINTEXT",
            "TAILBOX_KAFKA_SASL_MECHANISM": "PLAIN",
            "TAILBOX_KAFKA_SASL_USERNAME": principal,
            "TAILBOX_KAFKA_SASL_PASSWORD": "pw",
        }
        return pipeline.run_cli(*arguments, expect=expect, **login)

    with (
        start_temporary_stack(prepare=configure_authorizer) as stack,
        closing(PipelineFixture(stack, tmp_path)) as pipeline,
    ):
        bindings = [binding for grant in grants for binding in build_bindings(*grant, pipeline.settings.topic_prefix)]
        for future in pipeline.brokers.admin.create_acls(bindings).values():
            future.result()
        consume = ("consume", "apps.steps:consumer", "--until-idle")
        pipeline.emit_steps(10)
        assert "Grant the ACLs" in run_as("stranger", "relay", "--until-idle", expect=1).stderr
        run_as("relay", "relay", "--until-idle")
        run_as("consumer", *consume)

        pipeline.emit_steps(10, first=10)
        assert "Warning" not in run_as("admin", "register").stderr
        run_as("consumer", *consume)
        run_as("admin", "repartition", "3", "--yes")
        with pipeline.outbox.transaction():
            pipeline.outbox.execute(
                "INSERT INTO tailbox.outbox (aggregatetype, aggregateid, type, payload) VALUES ('new', 1, 'T', '0')"
            )
        pipeline.emit_steps(10, first=20)
        pipeline.wait_for_records(30)
        assert pipeline.count_records("new") == 1
        assert "unknown" not in {
            f["level"] for f in json.loads(run_as("observer", "health", "--json", expect=None).stdout)["findings"]
        }
        run_as("observer", "audit")
        run_as("consumer", *consume)
        pipeline.assert_once_and_in_order(30)
        run_as("observer", "doctor")
        assert "31" in run_as("observer", "prune", "--older-than", "0", "--yes").stdout
