from contextlib import closing

import pytest

from support import PipelineFixture


@pytest.fixture
def pipeline(postgres_stack, tmp_path):
    """Two migrated databases, with neither Kafka nor Connect."""
    with closing(PipelineFixture(postgres_stack, tmp_path)) as fixture:
        yield fixture
