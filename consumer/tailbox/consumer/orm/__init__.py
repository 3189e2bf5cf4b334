"""Adapters that put an ORM inside the batch's transaction."""

from tailbox.consumer.config import ConsumerConfig
from tailbox.consumer.orm.session import Session
from tailbox.errors import SetupError
from tailbox.settings import Settings
lazy from tailbox.consumer.orm.django import DjangoSession
lazy from tailbox.consumer.orm.sqlalchemy import SqlalchemySession


def create_session(config: ConsumerConfig, settings: Settings) -> Session:
    try:
        if config.orm == "django":
            return DjangoSession(config)
        if config.orm == "sqlalchemy":
            return SqlalchemySession(config, settings.consumer_database)
    except ImportError as error:
        raise SetupError(f"orm={config.orm!r} needs the extra of that name: {error}.") from None
    return Session(config, settings.consumer_database)
