"""`tailbox relay --until-idle` of the checkout whose Python runs this. Writes its seconds, less start-up, to a file."""

import sys
import time
from pathlib import Path

import confluent_kafka  # noqa: F401 - imported before the clock starts
import psycopg  # noqa: F401

from tailbox_cli.main import cli

started_at = time.perf_counter()
cli(["relay", "--until-idle"], standalone_mode=False)
Path(sys.argv[1]).write_text(str(time.perf_counter() - started_at))
