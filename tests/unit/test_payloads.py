import dataclasses
import json
from datetime import datetime
from decimal import Decimal
from typing import TypedDict

import msgspec
import pydantic
import pytest

import tailbox
from tailbox.codec import payloads
from tailbox.codec.payload_types import decoder_for


@dataclasses.dataclass
class Line:
    price: Decimal


class Model(pydantic.BaseModel):
    rate: float = 0.0
    rates: dict[int, float] = {}
    site: pydantic.HttpUrl | None = None


class Login(pydantic.BaseModel):
    password: pydantic.SecretStr | None = None
    tokens: dict[int, list[pydantic.SecretBytes]] = {}


class RevealedLogin(pydantic.BaseModel):
    password: pydantic.SecretStr
    token: pydantic.SecretStr = pydantic.Field(exclude=True)

    @pydantic.field_serializer("password")
    def reveal_password(self, value):
        return value.get_secret_value()


@pydantic.dataclasses.dataclass
class Item:
    quantity: int = pydantic.Field(gt=5, alias="qty")
    password: pydantic.SecretStr | None = None


@dataclasses.dataclass
class Basket:
    items: list[Item]


class BasketDict(TypedDict):
    items: list[Item]


class BasketStruct(msgspec.Struct):
    items: list[Item]


type BasketAlias = dict[str, list[Item]]


class Tag(pydantic.BaseModel, frozen=True):
    names: frozenset[int]


class Tagged(pydantic.BaseModel):
    tags: dict[str, set[Tag]]
    ordered: list[int] = []


CYCLE = []
CYCLE.append(CYCLE)


@pytest.mark.parametrize(
    ("payload", "message"),
    [
        ({"a": [1, {"b": float("nan")}]}, r"payload\.a\[1\]\.b is nan"),
        (Line(Decimal("Infinity")), r"payload\.price is Infinity"),
        (Model(rate=float("inf")), r"payload\.rate is inf"),
        (Model(rates={3: float("nan")}), r"payload\.rates\[3\] is nan"),
        ({"s": "a\x00b"}, r"payload\.s contains a NUL"),
        ({"s": "\ud800"}, "surrogate"),
        ({1: "x"}, "keys are strings"),
        ({"b": b"raw"}, r"payload\.b is of type bytes"),
        ({"o": {1, 2}}, "of type set"),
        (CYCLE, "nested more than 100"),
        pytest.param("x" * 2_000_000, "1,000,000 bytes", id="long string"),
        pytest.param([0] * 400_000, "1,000,000 bytes", id="long list"),
        (Login(password="s3cret"), r"payload\.password is a SecretStr"),
        ([Login(tokens={1: [b"s3cret"]})], r"payload\[0\]\.tokens\[1\]\[0\] is a SecretBytes"),
        (Item(qty=6, password="s3cret"), r"payload\.password is a SecretStr"),
        ({"password": pydantic.SecretStr("s3cret")}, r"payload\.password is of type SecretStr"),
    ],
)
def test_a_value_that_json_would_change_is_refused_with_its_path(payload, message):
    with pytest.raises(tailbox.InvalidEvent, match=message) as error:
        payloads.encode(payload)
    assert "s3cret" not in str(error.value)


def test_a_secret_that_is_excluded_or_revealed_on_purpose_is_accepted():
    assert json.loads(payloads.encode(RevealedLogin(password="a", token="b"))) == {"password": "a"}


@pytest.mark.parametrize("payload_type", [Basket, BasketDict, BasketAlias])
def test_a_nested_pydantic_dataclass_is_validated(payload_type):
    with pytest.raises(pydantic.ValidationError, match=r"items\.0\.qty"):
        decoder_for(payload_type)(b'{"items": [{"qty": 1}]}')


def test_a_pydantic_dataclass_is_validated():
    with pytest.raises(pydantic.ValidationError, match="qty"):
        decoder_for(Item)(b'{"qty": 1}')


@pytest.mark.parametrize("value", [Item(qty=6), Basket([Item(qty=6)]), Model(site="https://example.org/")])
def test_pydantic_values_round_trip(value):
    assert decoder_for(type(value))(payloads.to_json(value)) == value


def test_a_struct_that_contains_a_pydantic_type_is_refused():
    with pytest.raises(tailbox.SetupError, match="Item"):
        decoder_for(BasketStruct)


def test_the_canonical_form_ignores_the_order_of_sets_but_not_of_lists():
    def encode(names, ordered):
        tags = {Tag(names=frozenset(names)), Tag(names=frozenset())}
        return payloads.encode_canonical_forms({"request": Tagged(tags={"a": tags}, ordered=ordered)})[0]

    assert list(frozenset([0, 8])) != list(frozenset([8, 0]))
    assert encode([0, 8], [1, 2]) == encode([8, 0], [1, 2]) != encode([8, 0], [2, 1])


@pytest.mark.parametrize(
    ("parameter", "value"),
    [
        *(("aggregate_type", value) for value in ("order item", "a#b", "", "x" * 300, "a\n", None)),
        *(("aggregate_id", value) for value in (None, "", 1.5, True, "x" * 256, "a\x00")),
        ("type", ""),
        ("version", -1),
        ("schema_version", 2**31),
        ("deliver_at", datetime(2030, 1, 1)),
        ("deliver_at", 1800),
        ("caused_by", "an id"),
    ],
)
def test_an_invalid_argument_is_named_with_its_value(parameter, value):
    arguments = {"aggregate_type": "order", "aggregate_id": 1, "type": "T", "payload": {}, parameter: value}
    with pytest.raises(tailbox.InvalidEvent, match=f"^{parameter} ") as error:
        tailbox.emit(None, **arguments)
    assert repr(value)[:40] in str(error.value)


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"tenant": 7}, r"metadata\['tenant'\] must be a string, got the int 7"),
        ({7: "a"}, "keys must be strings, got 7"),
        ({"a": "\x00"}, "NUL"),
        ("tenant=acme", "mapping"),
        ({"a": "é" * 4092}, "8,192 bytes as JSON text, got 8,193"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_invalid_metadata_is_refused(metadata, message):
    with pytest.raises(tailbox.InvalidEvent, match=message):
        tailbox.emit(None, "order", 1, "T", {}, metadata=metadata)
