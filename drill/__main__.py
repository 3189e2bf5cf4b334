import sys
import time

import click

from drill.report import format_report
from drill.run import run_drill
from drill.schedule import LASTING_FAULTS, PUBLISHERS, build_rounds, build_run_config
from lab.servers import restart_service, start_temporary_stack


@click.command()
@click.option("--seed", "seeds", type=int, multiple=True, default=[1], show_default=True, help="Repeatable.")
@click.option("--publisher", "publishers", type=click.Choice(PUBLISHERS), multiple=True, help="Default: both.")
@click.option("--only", "fault_names", type=click.Choice(list(LASTING_FAULTS)), multiple=True, help="Repeatable.")
def main(seeds: tuple[int, ...], publishers: tuple[str, ...], fault_names: tuple[str, ...]) -> None:
    """Inject faults into the whole pipeline under load, and count violations. Exits 1 on any."""
    configs = [
        build_run_config(seed, publisher, fault_names) for seed in seeds for publisher in publishers or PUBLISHERS
    ]
    configs = [config for config in configs if build_rounds(config, fault_names)]
    if not configs:
        raise click.UsageError("None of these faults applies to that publisher.")
    results = []
    with start_temporary_stack(with_connect=any(config.publisher == "connector" for config in configs)) as stack:
        for config in configs:
            started_at = time.monotonic()
            for service in ("kafka", "connect") if "connect" in stack.state.ports else ("kafka",):
                restart_service(stack, service)  # a run that timed out can leave one down
            results.append(result := run_drill(stack, config, fault_names))
            print(f"  {time.monotonic() - started_at:.0f} s in all: {result.counts}", flush=True)
            for violation in result.violations:
                print(f"  VIOLATION: {violation}", flush=True)
    print(f"\n{format_report(results)}")
    violation_count = sum(len(result.violations) for result in results)
    sys.exit(f"\n{violation_count} violations." if violation_count else 0)


main()
