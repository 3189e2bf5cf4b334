"""Consumer: where an application registers its handlers."""

import asyncio
import functools
import threading
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager
from typing import Any, Literal

from tailbox.clients import background
from tailbox.codec.debezium import DebeziumFormat
from tailbox.consumer.config import ConsumerConfig, Lifespan, to_names
from tailbox.consumer.embedding import Host, run_embedded
from tailbox.consumer.registry import Registry
from tailbox.consumer.router import Router
from tailbox.errors import SetupError
from tailbox.settings import BROKERS, CONSUMER_DATABASE, Settings
lazy from tailbox.consumer.worker import Worker


class Consumer(Router):
    """Applies events exactly once, in order per aggregate. docs/consumer.md describes the options."""

    def __init__(
        self,
        name: str,
        *,
        aggregates: Iterable[str] = (),
        topics: Iterable[str] = (),
        start: Literal["earliest", "outbox", "latest"] = "earliest",
        ignore: Iterable[str] = (),
        unhandled: Literal["ignore", "park"] = "ignore",
        versions: Literal["skip_stale", "in_order"] | None = None,
        orm: Literal["django", "sqlalchemy"] | None = None,
        django_alias: str = "default",
        max_attempts: int = 10,
        retry_seconds: tuple[float, float] = (1.0, 300.0),
        handler_timeout: float = 60.0,
        batch_size: int = 10_000,
        concurrency: int = 1,
        max_connections: int = 32,
        lifespan: Lifespan | None = None,
        effect_workers: int = 8,
        kafka: Mapping[str, Any] = frozendict(),
        record_format: DebeziumFormat | None = None,
    ) -> None:
        super().__init__()
        self.name = name
        self.config = ConsumerConfig(
            name=name,
            aggregates=to_names(aggregates),
            topics=to_names(topics),
            start=start,
            ignore=to_names(ignore),
            unhandled=unhandled,
            versions=versions,
            orm=orm,
            django_alias=django_alias,
            max_attempts=max_attempts,
            retry_seconds=retry_seconds,
            handler_timeout=handler_timeout,
            batch_size=batch_size,
            concurrency=concurrency,
            max_connections=max_connections,
            lifespan=lifespan,
            effect_workers=effect_workers,
            kafka=kafka,
            record_format=record_format,
        )
        self.registry = Registry(handler_timeout, self.config.ignore)
        self._subscribe(lambda registration: registration(self.registry))
        self._stop_requested = threading.Event()

    def _load_settings(
        self, database_url: str | None, bootstrap_servers: str | None, settings: Settings | None
    ) -> Settings:
        if not self.registry.event_types:
            raise SetupError(
                f"Consumer {self.name!r} has no handlers, and would record every event as ignored. "
                "Import the module that registers them."
            )
        return settings or Settings.load({CONSUMER_DATABASE: database_url, BROKERS: bootstrap_servers})

    def run(
        self,
        *,
        until_idle: bool = False,
        listen: str | None = None,
        database_url: str | None = None,
        bootstrap_servers: str | None = None,
        settings: Settings | None = None,
    ) -> None:
        """Consume until SIGTERM, SIGINT or `stop()`, or with `until_idle` until caught up."""
        settings = self._load_settings(database_url, bootstrap_servers, settings)
        try:
            Worker(self.config, self.registry, settings, self._stop_requested).run(until_idle=until_idle, listen=listen)
        finally:
            self._stop_requested.clear()

    async def arun(
        self,
        *,
        until_idle: bool = False,
        listen: str | None = None,
        database_url: str | None = None,
        bootstrap_servers: str | None = None,
        settings: Settings | None = None,
    ) -> None:
        """`run` inside an application: async handlers run on this event loop, and cancelling it stops the consumer."""
        work = self._build_work(self._load_settings(database_url, bootstrap_servers, settings), until_idle, listen)
        await background.run_in_thread(work, self._stop_requested, "tailbox-consumer")

    @asynccontextmanager
    async def run_in_background(
        self,
        *,
        listen: str | None = None,
        database_url: str | None = None,
        bootstrap_servers: str | None = None,
        settings: Settings | None = None,
    ) -> AsyncIterator[None]:
        """Consume while the `async with` block runs. A fatal error cancels the block, and is raised from it."""
        work = self._build_work(self._load_settings(database_url, bootstrap_servers, settings), False, listen)
        async with background.run_in_background(work, self._stop_requested, "tailbox-consumer"):
            yield

    def _build_work(self, settings: Settings, until_idle: bool, listen: str | None) -> background.Work[None]:
        def run_worker(stop_requested: threading.Event, host: Host) -> None:
            Worker(self.config, self.registry, settings, stop_requested, host).run(until_idle=until_idle, listen=listen)

        return functools.partial(run_embedded, run_worker, asyncio.get_running_loop())

    def stop(self) -> None:
        """Finish the handlers in flight and end the run. Callable from any thread."""
        self._stop_requested.set()
