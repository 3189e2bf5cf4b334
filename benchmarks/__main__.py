import tempfile
import time
from contextlib import closing
from pathlib import Path

import click
import psycopg

from benchmarks.harness import Bench
from benchmarks.report import Report
from benchmarks.rows import commands, concurrency, consuming, emitting, handlers, history, pipelines, publishing
from lab.pipeline import Pipeline
from lab.servers import restart_service, start_temporary_stack
lazy from benchmarks import chart

ROWS = {
    name.removeprefix("measure_").replace("_", "-"): function
    for module in (consuming, handlers, concurrency, history, emitting, publishing, pipelines, commands)
    for name, function in vars(module).items()
    if name.startswith("measure_")
}
DEFAULT_ROWS = [name for name in ROWS if name not in ("start-outbox", "replay", "recover")]  # `history` has these
ROWS_WITH_CONNECT = ("connector-pipeline", "commands")


@click.command()
@click.argument("row_names", metavar="[ROW]...", nargs=-1, type=click.Choice(list(ROWS)))
@click.option("--rounds", "round_count", default=3, show_default=True, help="Runs of each contender.")
@click.option("--peers", type=click.Choice(["all", "hand-batched", "none"]), default="all", show_default=True)
@click.option(
    "--baseline",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    help="Another checkout, after `make install`. The insert, upsert, read-write and relay rows run it too.",
)
@click.option("--size", "size_factor", default=1.0, help="Multiplies every event count. For smoke tests.")
@click.option(
    "--chart", "chart_path", type=Path, help="Draw the insert, upsert and read-write rows into this PNG file."
)
def main(
    row_names: tuple[str, ...],
    round_count: int,
    peers: str,
    baseline: Path | None,
    size_factor: float,
    chart_path: Path | None,
) -> None:
    """Measure these rows, or all. A missed target is reported; a wrong result is an error."""
    if baseline and not (baseline / ".venv/bin/tailbox").exists():
        raise click.UsageError(f"{baseline} has no .venv/bin/tailbox. Run `make install` there.")
    report = Report(round_count)
    with start_temporary_stack(with_connect=False) as stack:
        # Commit times are the clock for every contender.
        with psycopg.connect(stack.state.database_url("postgres"), autocommit=True) as admin:
            admin.execute("ALTER SYSTEM SET track_commit_timestamp = on")
        stack.postgres.stop()
        restart_service(stack, "postgres")
        for name in row_names or DEFAULT_ROWS:
            started_at = time.monotonic()
            if name in ROWS_WITH_CONNECT:
                restart_service(stack, "connect")
            with tempfile.TemporaryDirectory() as directory, closing(Pipeline(stack, Path(directory))) as pipeline:
                ROWS[name](Bench(pipeline, report, size_factor, peers, baseline))
            print(f"  ({name} took {time.monotonic() - started_at:.0f} s)", flush=True)
    print(f"\n{report.format_summary()}")
    if chart_path:
        chart.draw_chart(report.samples, chart_path)


main.epilog = f"Rows: {', '.join(ROWS)}."
main()
