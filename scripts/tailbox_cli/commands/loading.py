"""Finding the consumer that MODULE:NAME names."""

import importlib
import os
import sys
import traceback
from pathlib import Path
from types import ModuleType

lazy import django

from tailbox import Consumer
from tailbox.errors import SetupError, TailboxError, format_one_line


def _describe_failure(action: str, error: Exception) -> SetupError:
    """If any of the user's code ran, its traceback is attached as a note."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals["__name__"].startswith((__name__, "importlib")):
        frames = frames.tb_next
    message = f"Cannot {action}: {type(error).__name__}: {format_one_line(error)}."
    if frames is None and isinstance(error, ModuleNotFoundError):
        return SetupError(f"{message} Check the name and the current directory.")
    locations = [f" See {frame.filename}:{frame.lineno}." for frame in traceback.extract_tb(frames)[-1:]]
    failure = SetupError(message + "".join(locations))
    failure.add_note("".join(traceback.format_exception(type(error), error, frames)).rstrip())
    return failure


def _import_module(name: str) -> ModuleType:
    sys.path.insert(0, str(Path.cwd()))
    try:
        if os.environ.get("DJANGO_SETTINGS_MODULE"):
            django.setup()  # a handlers module imports models
        return importlib.import_module(name)
    except TailboxError:
        raise
    except Exception as error:
        raise _describe_failure(f"import {name}", error) from None


def load_consumer(target: str) -> Consumer:
    """NAME is a Consumer, or a function without arguments that returns one."""
    module_name, _, name = target.strip().removesuffix("()").partition(":")
    module_name = module_name.removeprefix("./").removesuffix(".py").replace("/", ".")
    if not name or not all(part.isidentifier() for part in module_name.split(".")):
        raise SetupError(f"{target!r} is not MODULE:NAME. Write it as in shop.events:consumer.")
    module = _import_module(module_name)
    consumer = getattr(module, name, None)
    if callable(consumer) and not isinstance(consumer, Consumer):
        try:
            consumer = consumer()
        except TailboxError:
            raise
        except Exception as error:
            raise _describe_failure(f"call {name}()", error) from None
        if not isinstance(consumer, Consumer):
            raise SetupError(f"{name}() must return a tailbox.Consumer, got a {type(consumer).__name__}.")
    if not isinstance(consumer, Consumer):
        targets = [f"{module_name}:{other}" for other, value in vars(module).items() if isinstance(value, Consumer)]
        advice = f"Did you mean {' or '.join(targets)}?" if targets else "Define one with tailbox.Consumer(...)."
        raise SetupError(f"{module_name} has no Consumer named {name!r}. {advice}")
    return consumer
