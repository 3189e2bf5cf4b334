import sys

import pytest

from lab.servers import make_unique_name
from tailbox import SetupError
from tailbox_cli.commands.loading import load_consumer

FACTORY = "import tailbox\ndef build(): return tailbox.Consumer('billing', aggregates=['order'])"


@pytest.fixture
def write_module(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])

    def write(source):
        name = make_unique_name("handlers")
        (tmp_path / f"{name}.py").write_text(source)
        return name

    return write


@pytest.mark.parametrize("name", ["build", "build()"])
def test_a_factory_is_called(write_module, name):
    assert type(load_consumer(f"{write_module(FACTORY)}:{name}")).__name__ == "Consumer"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (
            "try:\n    {}['URL']\nexcept KeyError as e:\n    raise ValueError('no URL') from e",
            "KeyError.*line 4.*no URL",
        ),
        ("import absent_dependency", "line 1.*ModuleNotFoundError"),
        ("def build(:", "line 1.*SyntaxError"),
        ("def build(): 1 / 0", "in build.*ZeroDivisionError"),
        ("def build(): pass", "must return a tailbox.Consumer, got a NoneType"),
    ],
)
def test_a_failure_shows_the_traceback_of_the_users_code(write_module, source, expected):
    with pytest.raises(SetupError, match=f"(?s){expected}") as raised:
        load_consumer(f"{write_module(source)}:build")
    assert "importlib" not in "".join([str(raised.value), *getattr(raised.value, "__notes__", ())])


def test_an_absent_module_has_no_traceback(write_module):
    with pytest.raises(SetupError, match=r"^Cannot import absent: .* the current directory\.$"):
        load_consumer("absent:consumer")
