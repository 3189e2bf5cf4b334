"""What a consumer has registered, and which handler an event gets."""

from collections.abc import Callable, Collection

from tailbox.consumer.composition import compose_handlers
from tailbox.consumer.handlers import Effect, Handler
from tailbox.errors import SetupError
from tailbox.event import Event
from tailbox.storage.processes import ANY_EVENT_TYPE

# Event types come from records, so there is no limit to how many a handler for every type may meet.
_MAX_CACHED_HANDLERS = 10_000


class Registry:
    def __init__(self, handler_timeout: float, ignored_types: Collection[str] = ()) -> None:
        self._ignored_types = ignored_types
        self.handler_timeout = handler_timeout
        self.effects: dict[str, Effect] = {}
        self.error_hooks: list[Callable[[Event, BaseException], object]] = []
        self.reset_handler: Handler | None = None  # runs every on_reset hook
        self._reset_handlers: list[Handler] = []
        # The event type, the schema version and the handler, in the order of registration. None stands for every one.
        self._handlers: list[tuple[str | None, int | None, Handler]] = []
        self._middleware: list[Callable[..., object]] = []
        self._types: set[str | None] = set()
        self._resolved: dict[tuple[str, int], Handler | None] = {}
        self._unversioned: dict[str, Handler] = {}  # a shortcut for the types whose handlers take every version
        self._composed: dict[tuple[Handler, ...], Handler] = {}

    @property
    def event_types(self) -> list[str]:
        """The types that have a handler, with ANY_EVENT_TYPE if one takes every type."""
        return sorted(ANY_EVENT_TYPE if event_type is None else event_type for event_type in self._types)

    def add_handler(self, event_type: str | None, schema_version: int | None, handler: Handler) -> None:
        if event_type in self._ignored_types:
            raise SetupError(f"{event_type!r} has a handler and is in ignore=[...]. Remove one of the two.")
        for other_type, other_version, other in self._handlers:
            if (other_type, other_version) == (event_type, schema_version) and other.function == handler.function:
                raise SetupError(f"{event_type or 'on_any'} already has the handler {handler.name}. Register it once.")
        self._handlers.append((event_type, schema_version, handler))
        self._types.add(event_type)
        self._clear_caches()

    def add_middleware(self, function: Callable[..., object]) -> None:
        self._middleware.append(function)
        self._clear_caches()

    def add_reset_handler(self, handler: Handler) -> None:
        self._reset_handlers.append(handler)
        self.reset_handler = compose_handlers(self._reset_handlers.copy(), ())

    def add_effect(self, name: str, effect: Effect) -> None:
        if name in self.effects:
            raise SetupError(f"There is already an effect {name!r}. Give each effect a name of its own.")
        self.effects[name] = effect

    def _clear_caches(self) -> None:
        self._resolved, self._unversioned, self._composed = {}, {}, {}

    def list_handlers(self) -> list[tuple[str | None, int | None, Handler]]:
        """Return each handler with its event type and schema version. None stands for every one."""
        return list(self._handlers)

    def has_type(self, event_type: str) -> bool:
        return event_type in self._types

    def find_handler(self, event: Event) -> Handler | None:
        """Return one handler that runs the middleware and every handler of this event."""
        key = event.type, event.schema_version
        try:
            return self._resolved[key]
        except KeyError:
            if len(self._resolved) >= _MAX_CACHED_HANDLERS:
                self._resolved, self._unversioned = {}, {}
            handler = self._resolved[key] = self._resolve_handler(*key)
            return handler

    def find_handlers(self, events: list[Event]) -> list[Handler | None]:
        get_unversioned = self._unversioned.get
        return [get_unversioned(event.type) or self.find_handler(event) for event in events]

    def _resolve_handler(self, event_type: str, schema_version: int) -> Handler | None:
        versions = {version for other_type, version, _ in self._handlers if other_type == event_type}
        selected_version = schema_version if schema_version in versions else None
        if versions and selected_version not in versions:
            return None
        handlers = tuple(
            handler
            for other_type, version, handler in self._handlers
            if other_type is None or (other_type, version) == (event_type, selected_version)
        )
        if not handlers:
            return None
        if handlers not in self._composed:
            self._composed[handlers] = compose_handlers(handlers, self._middleware)
        if versions <= {None}:
            self._unversioned[event_type] = self._composed[handlers]
        return self._composed[handlers]
