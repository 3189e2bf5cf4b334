import json
import shutil
import subprocess
import tarfile

import jsonschema
import pytest
import yaml
from click.testing import CliRunner

from tailbox_cli.main import cli

SPECIFICATION_PACKAGE = "@asyncapi/specs@6.11.1"


def export_document(*options):
    result = CliRunner().invoke(cli, ["contracts", "export", "apps.contract_app:consumer", *options])
    assert result.exit_code == 0, result.exception
    return result.stdout


@pytest.fixture
def document():
    return json.loads(export_document())


def test_the_document_lists_the_topics_and_a_message_for_each_handler(document):
    assert [channel["address"] for channel in document["channels"].values()] == [
        "outbox.event.invoise",
        "outbox.event.order",
    ]
    messages = document["components"]["messages"]
    assert list(messages) == ["OrderPlaced", "OrderPaid.v2", "OrderCanceled"]
    headers = messages["OrderPaid.v2"]["headers"]["properties"]
    assert (headers["type"]["const"], headers["schema_version"]["const"]) == ("OrderPaid", "2")


def test_yaml_has_the_same_content(document):
    assert yaml.safe_load(export_document("--yaml")) == document


@pytest.mark.parametrize(
    ("message", "payload", "is_valid"),
    [
        ("OrderPlaced", {"lines": [{"price": "1.5", "size": [1, 2]}]}, True),
        ("OrderPlaced", {"lines": [{"price": "1.5", "size": [1, "2"]}]}, False),
        ("OrderPlaced", {"lines": [{}]}, False),
        ("OrderPaid.v2", {"method": {"kind": "card", "last_digits": 1}}, True),
        ("OrderPaid.v2", {"method": {"kind": "card"}}, False),
        ("OrderCanceled", [None], True),
    ],
)
def test_the_schemas_accept_what_the_handlers_do(document, message, payload, is_valid):
    schema = document | {"$ref": f"#/components/messages/{message}/payload"}
    assert jsonschema.Draft7Validator(schema).is_valid(payload) is is_valid


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("npm"), reason="needs npm to fetch AsyncAPI's schema")
def test_the_document_is_valid_asyncapi(document, tmp_path):
    subprocess.run(["npm", "pack", "--silent", SPECIFICATION_PACKAGE], cwd=tmp_path, check=True)
    with tarfile.open(next(tmp_path.glob("*.tgz"))) as package:
        schema = json.load(package.extractfile("package/schemas/3.0.0-without-$id.json"))
    validator = jsonschema.Draft7Validator(schema)
    validator.validate(document)
    assert not validator.is_valid(document | {"channels": {"a": {"address": 1}}})
