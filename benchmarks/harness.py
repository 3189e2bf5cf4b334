"""What every row is given, and the contenders' processes."""

import functools
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.report import Report
from lab.pipeline import ROOT, Pipeline
from tailbox.storage import migrations
from tailbox_cli.stack import downloads

_CONSUMER_TABLES = """
    DROP SCHEMA IF EXISTS tailbox CASCADE;
    DROP TABLE IF EXISTS inbox, inbox_events, orders, order_lines, balances, versions;
    CREATE TABLE inbox (consumer text COLLATE "C", event_id uuid, PRIMARY KEY (consumer, event_id));
    CREATE TABLE orders (n bigint PRIMARY KEY, aggregate text NOT NULL, amount bigint NOT NULL);
    CREATE TABLE order_lines (n bigint, line integer, amount bigint NOT NULL, PRIMARY KEY (n, line));
    CREATE TABLE balances (aggregate text PRIMARY KEY, amount bigint NOT NULL);
    CREATE TABLE versions (aggregate text PRIMARY KEY, version bigint NOT NULL);
"""


@dataclass(frozen=True)
class Bench:
    pipeline: Pipeline
    report: Report
    size_factor: float = 1
    peers: str = "all"  # or "hand-batched" or "none"
    baseline: Path | None = None  # another checkout of tailbox, with its .venv

    def scale_count(self, count: int) -> int:
        return max(round(count * self.size_factor), 100)


@functools.cache
def install_older_python() -> Path:
    environment = ROOT / ".venv-peers"
    uv = Path(sys.executable).with_name("uv")
    if not environment.exists():
        python = downloads.install_conda_package("python=3.13") / "python"
        subprocess.run([uv, "venv", "-q", "-p", python, environment], check=True)
    subprocess.run(
        [uv, "pip", "install", "-q", "-p", environment, "-r", ROOT / "benchmarks/older-python.txt"], check=True
    )
    return environment / "bin/python"


@dataclass(frozen=True)
class Contender:
    module: str
    arguments: tuple[str, ...] = ()
    record_limit: int | None = None  # a slow peer stops early
    process_count: int = 1
    checkout: Path | None = None  # of tailbox, if not this one

    @property
    def is_tailbox(self) -> bool:
        return self.module.startswith("with_tailbox") or "tailbox" in self.arguments

    @property
    def claims_query(self) -> str:
        """A query for its claims' event ids and transactions."""
        if self.module == "with_omni_box":
            return "SELECT message_id::uuid AS id, xmin FROM inbox_events"
        table = "tailbox.processed_events WHERE outcome = 'applied'" if self.is_tailbox else "inbox"
        return f"SELECT event_id AS id, xmin FROM {table}"

    def start(self, pipeline: Pipeline, **environment: str) -> subprocess.Popen[bytes]:
        python = self.checkout / ".venv/bin/python" if self.checkout else sys.executable
        if self.module in ("with_quix", "with_omni_box"):
            python = install_older_python()
        return pipeline.spawn(str(python), "-m", f"benchmarks.contenders.{self.module}", *self.arguments, **environment)


TAILBOX = Contender("with_tailbox")
HAND_BATCHED = Contender("by_hand", ("hand_batched",))


def run_checkout_cli(pipeline: Pipeline, checkout: Path, *arguments: str, **environment: str) -> None:
    wait_for_success(pipeline, pipeline.spawn(str(checkout / ".venv/bin/tailbox"), *arguments, **environment))


def wait_for_success(pipeline: Pipeline, process: subprocess.Popen[bytes]) -> list[float]:
    """Returns samples of its resident size in MB. The kernel's own peak would count the parent's before the exec."""
    samples = []
    with suppress(psutil.NoSuchProcess):
        observed_process = psutil.Process(process.pid)
        while process.returncode is None:
            samples.append(observed_process.memory_info().rss / 1e6)
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.1)
    if process.wait():
        raise RuntimeError(f"{process.args} exited {process.returncode}:\n{pipeline.read_log(process)[-3000:]}")
    return samples


def reset_consumer_database(pipeline: Pipeline, checkout: Path | None = None) -> None:
    """Empty tables, with both sides of the schema of `checkout` or of this one."""
    pipeline.sink.execute(_CONSUMER_TABLES)
    if checkout:
        run_checkout_cli(pipeline, checkout, "migrate", TAILBOX_DATABASE_URL=pipeline.consumer_url)
    else:
        migrations.migrate(pipeline.sink, *migrations.SIDES)


def fill_outbox(pipeline: Pipeline, event_count: int, aggregate_type: str = "order", per_transaction: int = 1) -> None:
    pipeline.outbox.execute(f"""
        DO $$ BEGIN
        FOR start IN 0..{event_count - 1} BY {per_transaction} LOOP
            SET LOCAL synchronous_commit = off;
            INSERT INTO tailbox.outbox (aggregatetype, aggregateid, type, payload)
            SELECT '{aggregate_type}', 'a' || n % 10000, 'Ordered', jsonb_build_object('n', n, 'amount', n % 1000,
                   'note', encode(sha512(int4send(n)) || sha512(int4send(-n)), 'hex'))
            FROM generate_series(start, least(start + {per_transaction}, {event_count}) - 1) n;
            COMMIT;
        END LOOP; END $$""")
    pipeline.outbox.execute("VACUUM ANALYZE")
