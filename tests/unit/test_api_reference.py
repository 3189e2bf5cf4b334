"""docs/api.md covers the public API."""

import inspect
import re

import pytest

import tailbox
from lab.pipeline import ROOT
from tailbox import errors, testing

REFERENCE = (ROOT / "docs/api.md").read_text()
EXPORTS = {name: getattr(module, name) for module in (tailbox, testing) for name in module.__all__}
# These two have only their constructor's options, which are documented where the reference links to.
CLASS_NAMES = [
    name
    for name, value in EXPORTS.items()
    if inspect.isclass(value) and not issubclass(value, Exception) and name not in ("DebeziumFormat", "NewEvent")
]


def find_undocumented(names, text=REFERENCE):
    return [name for name in names if not re.search(rf"`{name}\b", text)]


def get_section(class_name):
    """Return the text under the heading that names the class, or the whole reference if it has none."""
    section = re.search(rf"^### [^\n]*`{class_name}`.*?(?=^#|\Z)", REFERENCE, re.MULTILINE | re.DOTALL)
    return section[0] if section else REFERENCE


def test_every_exported_name_is_documented():
    assert find_undocumented(EXPORTS) == []


@pytest.mark.parametrize("class_name", CLASS_NAMES)
def test_every_public_member_is_documented(class_name):
    members = [name for name in dir(EXPORTS[class_name]) if not name.startswith("_")]
    assert find_undocumented(members, get_section(class_name)) == []


def test_every_exception_of_the_errors_module_is_exported():
    names = [name for name, value in vars(errors).items() if inspect.isclass(value) and issubclass(value, Exception)]
    assert set(names) <= set(tailbox.__all__)


def test_every_option_of_debezium_format_is_documented():
    page = (ROOT / "docs/debezium-topics.md").read_text()
    assert find_undocumented(inspect.signature(tailbox.DebeziumFormat).parameters, page) == []
