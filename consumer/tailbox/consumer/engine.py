"""Everything that applying records needs, whatever their source: connections, the event loop and the lifespan."""

import asyncio
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager, ExitStack, closing, contextmanager
from typing import Any, Self

from msgspec.structs import replace

from tailbox.clients.watchdog import Watchdog, exit_process
from tailbox.consumer.batch.failures import HANDLER_ERRORS, FailureKind
from tailbox.consumer.batch.processor import BatchProcessor
from tailbox.consumer.batch.result import BatchResult
from tailbox.consumer.batch.transaction import CommittedBatch
from tailbox.consumer.circuit_breaker import CircuitBreaker
from tailbox.consumer.concurrency.lanes import JoiningRegistry
from tailbox.consumer.concurrency.processor import ConcurrentProcessor
from tailbox.consumer.concurrency.scheduler import Scheduler
from tailbox.consumer.config import ConsumerConfig
from tailbox.consumer.event_loop import EventLoop
from tailbox.consumer.orm import create_session
from tailbox.consumer.orm.session import Session
from tailbox.consumer.registry import Registry
from tailbox.consumer.sources.source import Source
from tailbox.errors import SetupError
from tailbox.settings import Settings

log = logging.getLogger("tailbox")


class Engine:
    """A context manager, to be entered and used by the thread that owns `session`."""

    def __init__(
        self,
        config: ConsumerConfig,
        registry: Registry,
        settings: Settings,
        session: Session,
        on_commit: Callable[[CommittedBatch], None],
        *,
        host_loop: asyncio.AbstractEventLoop | None = None,
        on_hang: Callable[[], None] = exit_process,
    ) -> None:
        self._config = config
        self._registry = registry
        self._settings = settings
        self._session = session
        self._on_commit = on_commit
        self._on_hang = on_hang
        self._commit_lock = threading.Lock()
        self._circuit_breaker = CircuitBreaker(config)
        self._concurrent: ConcurrentProcessor | None = None
        self.event_loop = EventLoop(host_loop)

    def __enter__(self) -> Self:
        config, session = self._config, self._session
        with ExitStack() as cleanup:
            cleanup.callback(self.event_loop.close)
            session.event_loop, session.state = self.event_loop, self._enter_lifespan(cleanup)
            watchdog = cleanup.enter_context(Watchdog(config.handler_timeout, on_hang=self._on_hang))
            if config.concurrency == 1:
                self._processor = self._create_processor(self._registry, session, watchdog, can_serialize=True)
            else:
                registry = JoiningRegistry(self._registry, session)
                self._processor = self._create_processor(registry, session, watchdog, can_serialize=True)
                scheduler = Scheduler(config, self._registry, session, self._open_lane, self._on_hang)
                self._concurrent = cleanup.enter_context(
                    closing(ConcurrentProcessor(config, self._processor, registry, scheduler))
                )
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def _enter_lifespan(self, cleanup: ExitStack) -> Any:
        if self._config.lifespan is None:
            return None
        manager = self._config.lifespan
        if not isinstance(manager, AbstractContextManager | AbstractAsyncContextManager):
            manager = manager()
        if isinstance(manager, AbstractAsyncContextManager):
            return cleanup.enter_context(self.event_loop.enter_async_context(manager))
        if isinstance(manager, AbstractContextManager):
            return cleanup.enter_context(manager)
        raise SetupError(
            f"lifespan must return a context manager, got {manager!r}. "
            "Decorate it with contextlib.contextmanager or contextlib.asynccontextmanager."
        )

    def _create_processor(
        self, registry: Registry, session: Session, watchdog: Watchdog, *, can_serialize: bool
    ) -> BatchProcessor:
        return BatchProcessor(
            self._config,
            registry,
            session,
            watchdog,
            self._circuit_breaker,
            self._handle_commit,
            can_serialize=can_serialize,
        )

    @contextmanager
    def _open_lane(self) -> Iterator[tuple[BatchProcessor, JoiningRegistry]]:
        watchdog = Watchdog(self._config.handler_timeout, on_hang=self._on_hang)
        with closing(create_session(self._config, self._settings)) as session, watchdog:
            session.event_loop, session.state = self.event_loop, self._session.state
            registry = JoiningRegistry(self._registry, session)
            # A lane holds its transaction while a handler waits, so serializing lanes would end the concurrency.
            yield self._create_processor(registry, session, watchdog, can_serialize=False), registry

    def process(self, source: Source) -> BatchResult | None:
        """Make some progress on the source's queue. Returns the result if that was one batch of the source's own."""
        if self._concurrent is None:
            return self._processor.process_batch(source)
        self._concurrent.step(source)
        return None

    def cancel_dropped_work(self) -> None:
        if self._concurrent is not None:
            self._concurrent.cancel_stale_windows()

    def drain(self) -> None:
        """Wait for the calls in flight, and commit them."""
        if self._concurrent is not None:
            self._concurrent.cancel_stale_windows()
            sources = self._concurrent.stop_starting_calls()
            while sources and self._concurrent.has_work_in_flight:
                for source in sources:
                    self._concurrent.step(source)

    def _handle_commit(self, committed: CommittedBatch) -> None:
        with self._commit_lock:
            self._on_commit(committed)
        for update in committed.circuit_decision.updates if self._concurrent else ():
            previous = committed.state.circuits.get(update.event_type)
            if self._concurrent and update.is_open and not (previous and previous.is_open):
                self._concurrent.skip_event_type(update.event_type)
        for hook in committed.hooks:
            self._call_hook("An on_commit hook failed; the events stay applied", hook)
        for parked in committed.result.parked if self._registry.error_hooks else ():
            failure = parked.failure
            if (
                parked.is_head
                and parked.event
                and failure
                and failure.exception
                and failure.kind is not FailureKind.DEFERRED
            ):
                handler = self._registry.find_handler(parked.event)
                event = (
                    replace(parked.event, payload=handler.get_first_payload(parked.event.payload))
                    if handler
                    else parked.event
                )
                for error_hook in self._registry.error_hooks:
                    self._call_hook("An on_error hook failed", error_hook, event, failure.exception)

    def _call_hook(self, failure_message: str, hook: Callable[..., object], *args: object) -> None:
        try:
            self.event_loop.call_function(hook, *args, timeout_seconds=self._config.handler_timeout)
        except HANDLER_ERRORS:
            log.exception(failure_message)
