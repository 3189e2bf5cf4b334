from pathlib import Path

import alembic.command
import alembic.config
import httpx
import pytest
from shop.app import app, get_engine


@pytest.fixture(scope="session")
def tailbox_template_url(tailbox_template_url):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("TAILBOX_DATABASE_URL", tailbox_template_url)
        alembic.command.upgrade(alembic.config.Config(Path(__file__).parent.parent / "alembic.ini"), "head")
    return tailbox_template_url


@pytest.fixture
async def client(tailbox_database_url):
    """This transport does not run the lifespan, so neither the relay nor the consumer starts."""
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://shop") as client:
        yield client
    await get_engine().dispose()
    get_engine.cache_clear()
