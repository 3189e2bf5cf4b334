"""Draining a backlog with the basic handlers, against every peer and under varied conditions."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from benchmarks.backlog import Backlog
from benchmarks.harness import HAND_BATCHED, TAILBOX, Bench, Contender
from lab.databases import replace_port
from lab.proxy import Proxy

PEERS = {
    "hand-batched": HAND_BATCHED,
    "FastStream": Contender("with_faststream"),
    "Quix Streams": Contender("with_quix"),
    "omni-box": Contender("with_omni_box", record_limit=200),
    "textbook": Contender("by_hand", ("textbook",), record_limit=2000),
}
PAIR = {"tailbox": TAILBOX, "hand-batched": HAND_BATCHED}


def _count_headers(checkout: Path) -> int:
    """Of the records that the checkout's publishers write. The first release has no metadata header."""
    return 7 if any(checkout.glob("sql/*_outbox_metadata.sql")) else 6


def _compare_with_baseline(
    bench: Bench, event_count: int, title: str, work: str, own: dict[str, Contender], **peers: Contender
) -> None:
    """With --baseline, each of tailbox's contenders also runs from that checkout, on records of its own format."""
    runs = Backlog(bench, event_count).build_runs(work, own | PEERS | peers)
    if bench.baseline:
        baselines = {f"baseline {name}": replace(own[name], checkout=bench.baseline) for name in own}
        runs = (
            Backlog(bench, event_count, header_count=_count_headers(bench.baseline)).build_runs(work, baselines) | runs
        )
    bench.report.alternate(title, "events/s", runs)
    for name in own:
        bench.report.compare(name, f"baseline {name}", at_least=0.95)


@contextmanager
def delay_database(bench: Bench) -> Iterator[dict[str, str]]:
    """The environment of a consumer whose round trips take a millisecond longer."""
    with Proxy(bench.pipeline.stack.state.ports["postgres"], delay_seconds=0.001) as proxy:
        yield {"TAILBOX_CONSUMER_DATABASE_URL": replace_port(bench.pipeline.consumer_url, proxy.port)}


def measure_insert(bench: Bench) -> None:
    copy_only = Contender("by_hand", ("copy_only",))
    _compare_with_baseline(bench, 200_000, "insert a row", "insert", {"tailbox": TAILBOX}, COPY=copy_only)
    bench.report.compare("tailbox", *PEERS, at_least=4)
    bench.report.compare("tailbox", "textbook", at_least=30)
    bench.report.compare("tailbox", "COPY", at_least=0.8)


def measure_upsert(bench: Bench) -> None:
    own = {"tailbox": TAILBOX, "tailbox on_batch": Contender("with_tailbox", ("set_based",))}
    _compare_with_baseline(bench, 100_000, "upsert a balance", "upsert", own)
    for name in own:
        bench.report.compare(name, *PEERS, at_least=2)


def measure_upsert_aggregates(bench: Bench) -> None:
    for aggregate_count, event_count in ((10, 50_000), (1_000_000, 80_000)):
        backlog = Backlog(bench, event_count, aggregate_count=aggregate_count)
        backlog.compare_contenders(f"upsert, {aggregate_count:,} aggregates", "upsert", PAIR)
        bench.report.compare("tailbox", "hand-batched", at_least=2)


def measure_read_write(bench: Bench) -> None:
    _compare_with_baseline(bench, 15_000, "read, then write", "read_write", {"tailbox": TAILBOX})
    bench.report.compare("tailbox", *PEERS, at_least=1)
    bench.report.compare("tailbox", "textbook", at_least=4)


def measure_poison(bench: Bench) -> None:
    styles = {"handler raises": "raising_poison", "insert is refused": "sql_poison"}
    contenders = {"clean": TAILBOX} | {name: Contender("with_tailbox", (style,)) for name, style in styles.items()}
    Backlog(bench, 150_000, aggregate_count=None).compare_contenders("one poison event in 1,000", "insert", contenders)
    for name in styles:
        bench.report.compare(name, "clean", at_least=0.4)


def measure_processes(bench: Bench) -> None:
    backlog, shared_rows = Backlog(bench, 400_000, partition_count=12), Contender("with_tailbox", ("shared_rows",))
    contenders = {"one process": shared_rows, "four processes": replace(shared_rows, process_count=4)}
    backlog.compare_contenders("update the same 200 rows", "upsert", contenders)
    bench.report.compare("four processes", "one process", at_least=0.5)
    contenders = {"one process": TAILBOX, "two processes": replace(TAILBOX, process_count=2)}
    backlog.compare_contenders("insert with several processes", "insert", contenders)
    bench.report.compare("two processes", "one process")


def _compare_inputs(bench: Bench, options_by_title: dict[str, dict]) -> None:
    for title, options in options_by_title.items():
        Backlog(bench, **{"event_count": 60_000} | options).compare_contenders(title, "insert", PAIR)
        bench.report.compare("tailbox", "hand-batched")


def measure_payload_sizes(bench: Bench) -> None:
    _compare_inputs(
        bench,
        {
            "100 B payloads": {"payload_bytes": 100},
            "10 kB payloads": {"payload_bytes": 10_000, "event_count": 30_000},
            "100 kB payloads": {"payload_bytes": 100_000, "event_count": 5000},
        },
    )


def measure_topic_shapes(bench: Bench) -> None:
    _compare_inputs(
        bench,
        {
            "1 partition": {"partition_count": 1},
            "12 partitions": {"partition_count": 12},
            "10% duplicates": {"duplicate_fraction": 0.1},
        },
    )


def measure_remote_database(bench: Bench) -> None:
    with delay_database(bench) as environment:
        Backlog(bench, 100_000).compare_contenders("insert, 1 ms to the database", "insert", PAIR, **environment)
    bench.report.compare("tailbox", "hand-batched")


def measure_scale(bench: Bench) -> None:
    usual_backlog, large_backlog = Backlog(bench), Backlog(bench, 2_000_000)
    large_name = "10 million ids, 2 million events"
    rates = {
        "no ids, 200,000 events": [usual_backlog.drain(TAILBOX, "insert")],
        large_name: [large_backlog.drain(TAILBOX, "insert", old_id_count=bench.scale_count(10_000_000))],
    }
    bench.report.record("at scale", "events/s", rates)
    bench.report.compare(large_name, "no ids, 200,000 events", at_least=0.7)
    samples = large_backlog.memory_samples
    middle = len(samples) // 2
    peaks = {"first half": [max(samples[:middle])], "second half": [max(samples[middle:])]}
    bench.report.record("peak memory at scale", "MB", peaks)
    bench.report.check_target("the consumer's peak", max(samples), at_most=250)
