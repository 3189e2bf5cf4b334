"""The connector's config and its manifests."""

import json

import pytest
import yaml

import tailbox
from lab.pipeline import ROOT
from tailbox.settings import Settings
from tailbox.storage.publisher_state import Publisher
from tailbox_cli.connector import manifests
from tailbox_cli.connector.config import build_config, get_stored_overrides, merge_overrides
from tailbox_cli.connector.rest_client import extract_root_cause, parse_kafka_version

TEMPLATE = json.loads((ROOT / "connect-config/connector.json").read_text())
# From the MSK Connect developer guide, "Supported worker configuration properties".
MSK_PRODUCER_KEYS = {"acks", "batch.size", "compression.type", "enable.idempotence", "linger.ms"}
MSK_REJECTED_PREFIXES = ("bootstrap.servers", "group.id", "scheduled.rebalance", "config.storage", "status.storage")


def make_settings(url="postgresql://u:hunter2@h/d", **values):
    return Settings({"TAILBOX_CONNECTOR_DATABASE_URL": url, **values})


def test_the_template_is_what_register_builds():
    assert build_config(make_settings("postgresql://tailbox_connector:secret@postgres/tailbox")) == TEMPLATE


def test_every_setting_of_the_template_has_its_reason():
    reasons = (ROOT / "connect-config/README.md").read_text()
    assert [key for key in TEMPLATE if f"`{key}`" not in reasons] == []


@pytest.mark.parametrize(
    "values",
    [
        {"url": "host=h dbname=d user=${env:HOME}"},
        {"url": "host=h user=u dbname=d?socketFactory=x"},
        {"url": "host=h user=u dbname=d sslpassword=hunter2"},
        {"url": "host=h user=u dbname=d sslcrl=/crl.pem"},
        {"url": "host=h user=u dbname=d sslrootcert=system sslmode=require"},
        {"TAILBOX_TOPIC_PREFIX": "a$1"},
        {"TAILBOX_CONNECTOR_PASSWORD_REF": "hunter2"},
    ],
)
def test_a_setting_that_the_connector_would_misread_is_refused(values):
    with pytest.raises(tailbox.SetupError) as error:
        build_config(make_settings(**values))
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("errors.tolerance", "all"),
        ("producer.override.sasl.jaas.config", "hunter2"),
        ("column.mask.with.12.chars", "tailbox.outbox.aggregateid"),
        ("column.truncate.to.5.chars", "tailbox.outbox.payload"),
        ("topic.creation.default.cleanup.policy", "compact"),
        ("topic.creation.orders.cleanup.policy", "delete,compact"),
        ("topic.creation.default.max.message.bytes", "1000"),
        ("producer.override.max.request.size", "1MB"),
        ("poll.dispatch.interval.ms", "100"),
        ("value.converter.encoding", "UTF-16"),
        ("signal.data.collection", "public.signals"),
    ],
)
def test_an_override_that_breaks_a_guarantee_is_refused(key, value):
    with pytest.raises(tailbox.SetupError, match=key) as error:
        build_config(make_settings(), {key: value})
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize(
    ("url", "expected_keys"),
    [
        ("postgresql://u@a:1,b:2/d", {"database.hostname": "a:1,b", "database.port": "2"}),
        (
            "postgresql://u@h/d?sslcert=/c.pem&sslkey=/k.pk8",
            {"database.sslcert": "/c.pem", "database.sslkey": "/k.pk8"},
        ),
        (
            "postgresql://u@h/d?sslrootcert=system",
            {
                "database.sslrootcert": None,
                "database.sslmode": "verify-full",
                "database.sslfactory": "org.postgresql.ssl.DefaultJavaSSLFactory",
            },
        ),
        ("postgresql://u@h/d?channel_binding=require", {"driver.channelBinding": "require"}),
    ],
)
def test_connection_parameters_are_passed_on(url, expected_keys):
    config = build_config(make_settings(url))
    assert {key: config.get(key) for key in expected_keys} == expected_keys


def test_overrides_are_kept_until_they_are_unset():
    assert merge_overrides({"a": "1", "b": "2"}, {"c": "3"}, ["b"]) == {"a": "1", "c": "3"}


def test_unsetting_an_unknown_key_lists_the_known_ones():
    with pytest.raises(tailbox.SetupError, match=r"Set: poll\.interval\.ms"):
        merge_overrides({"poll.interval.ms": "5"}, {}, ["poll.interval"])


def test_the_overrides_of_the_first_release_are_derived_from_its_config():
    settings = make_settings("postgresql://u@h/d?sslmode=require", TAILBOX_PARTITIONS="9", TAILBOX_NAME="other")
    publisher = Publisher(config=build_config(settings, {"poll.interval.ms": "5"}))
    assert get_stored_overrides(publisher) == {"poll.interval.ms": "5"}


def test_the_strimzi_manifest_uses_a_provider_that_strimzi_configures():
    text = manifests.render_strimzi(make_settings(), {"producer.override.linger.ms": "9"}, "connect")
    resource = yaml.safe_load(text)
    config = resource["spec"]["config"]
    assert resource["apiVersion"] == "kafka.strimzi.io/v1" and "tasks.max" not in config
    assert config["database.password"] == "${strimzienv:TAILBOX_CONNECTOR_PASSWORD}" and "hunter2" not in text
    assert config["producer.override.linger.ms"] == "9"


def test_the_msk_connector_keeps_only_the_producer_overrides_that_were_set():
    text = manifests.render_msk_connector(make_settings(), {"producer.override.linger.ms": "9"})
    config = json.loads(text)["connectorConfiguration"]
    assert {key: config[key] for key in config if key.startswith("producer.")} == {"producer.override.linger.ms": "9"}
    assert config["tasks.max"] == "1" and "hunter2" not in text


def test_the_msk_worker_defines_the_connectors_provider_and_has_only_supported_keys():
    settings = make_settings("postgresql://u@db.c1.eu-west-1.rds.amazonaws.com/d")
    worker = dict(line.split("=") for line in manifests.render_msk_worker(settings).splitlines())
    password = json.loads(manifests.render_msk_connector(settings, {}))["connectorConfiguration"]["database.password"]
    assert password.startswith("${" + worker["config.providers"] + ":")
    assert worker["config.providers.secretsmanager.param.region"] == "eu-west-1"
    assert {key.removeprefix("producer.") for key in worker if key.startswith("producer.")} == MSK_PRODUCER_KEYS
    assert not any(key.startswith(MSK_REJECTED_PREFIXES) for key in worker)


@pytest.mark.parametrize(
    ("text", "expected"), [("3.6.2", (3, 6)), ("7.6.1-ccs", (3, 6)), ("8.1.0-ce", (4, 1)), ("unknown", None)]
)
def test_a_workers_version_is_read_as_a_kafka_release(text, expected):
    assert parse_kafka_version(text) == expected


def test_the_recommended_worker_settings_lower_no_replication_factor():
    assert "REPLICATION_FACTOR" not in (ROOT / "connect-config/worker.env").read_text()


def test_an_address_never_shows_its_password():
    assert "hunter2" not in repr(make_settings().connector_database)


def test_the_root_cause_is_one_line():
    trace = "org.a.ConnectException: outer\n\tat x\nCaused by: org.b.PSQLException: FATAL: no\n\tat y\n"
    assert extract_root_cause(trace) == "PSQLException: FATAL: no"
