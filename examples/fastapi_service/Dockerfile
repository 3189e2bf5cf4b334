# From the repository's root: docker build --file examples/fastapi_service/Dockerfile .
# This image has not been built. The test suite runs the same two commands without a container.
FROM python:3.15-slim

COPY pyproject.toml constraints.txt README.md docker-compose.yml /tailbox/
COPY consumer /tailbox/consumer
COPY scripts /tailbox/scripts
COPY sql /tailbox/sql
COPY connect-config /tailbox/connect-config
RUN pip install --no-cache-dir --constraint /tailbox/constraints.txt '/tailbox[pydantic,sqlalchemy]' alembic fastapi

WORKDIR /app
COPY examples/fastapi_service .
USER nobody
# Give it TAILBOX_DATABASE_URL and TAILBOX_KAFKA_BOOTSTRAP_SERVERS. Before each release, run `alembic upgrade head`.
CMD ["uvicorn", "shop.app:app", "--host", "0.0.0.0", "--port", "8000"]
