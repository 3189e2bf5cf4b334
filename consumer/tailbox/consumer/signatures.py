"""Checking the functions that users register, and reading their payload types."""

import annotationlib
import inspect
from collections.abc import Callable
from typing import Any, get_args, get_origin

from tailbox.consumer.handlers import Call, get_function_name
from tailbox.errors import SetupError
from tailbox.event import Event


def is_async_function(function: Callable[..., object]) -> bool:
    """Also true of a plain wrapper around an `async def`, and of an object with an async `__call__`."""
    return any(map(inspect.iscoroutinefunction, (function, inspect.unwrap(function), type(function).__call__)))


def check_function(function: Callable[..., object], *parameters: str) -> None:
    name = get_function_name(function)
    for candidate in (inspect.unwrap(function), type(function).__call__):
        if inspect.isgeneratorfunction(candidate) or inspect.isasyncgenfunction(candidate):
            raise SetupError(f"{name} is a generator, so its body would never run. Remove the `yield`.")
    try:
        inspect.signature(function, annotation_format=annotationlib.Format.STRING).bind(*parameters)
    except TypeError:
        raise SetupError(f"{name} must take ({', '.join(parameters)}).") from None


def get_payload_type(function: Callable[..., object]) -> Any:
    """Return P, where the first parameter is an Event[P], a list of them or a Call[P]."""
    signature = inspect.signature(function, annotation_format=annotationlib.Format.STRING)
    annotation_text = next(iter(signature.parameters.values())).annotation
    if annotation_text is inspect.Parameter.empty:
        return Any
    try:
        # Only this annotation has to resolve. `tx: Tx` may be imported for the type checker alone.
        annotations = inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF)
        annotation = next(iter(annotations.parameters.values())).annotation
        if isinstance(annotation, str):
            annotation = annotationlib.ForwardRef(annotation, owner=inspect.unwrap(function))
        if isinstance(annotation, annotationlib.ForwardRef):
            annotation = annotation.evaluate()
    except NameError as error:
        raise SetupError(f"Cannot resolve the annotation {annotation_text}: {error}. Define it first.") from None
    while True:
        if hasattr(annotation, "__value__"):
            annotation = annotation.__value__  # a `type` alias
        elif get_origin(annotation) in (Event, Call):
            return get_args(annotation)[0]
        elif len(get_args(annotation)) == 1:
            annotation = get_args(annotation)[0]
        elif annotation in (Event, Call, Any, list, object):
            return Any
        else:
            raise SetupError(f"Annotate the first parameter as tailbox.Event[YourPayload], not as {annotation_text}.")
