import pytest

from drill.environment import RunConfig
from drill.run import run_drill

pytestmark = [pytest.mark.native, pytest.mark.slow]


def test_a_short_drill_has_no_violations(stack):
    fault_names = ("outbox server crashed", "slot invalidated", "consumer database restored from a backup")
    result = run_drill(stack, RunConfig(1, "connector"), fault_names)
    assert result.violations == [] and result.counts.expected > 1000


@pytest.mark.parametrize(
    ("safeguard", "publisher", "fault_name", "count_name"),
    [
        ("claim", "connector", "slot invalidated", "doubled"),
        ("parked_order", "relay", "relays killed", "out_of_order"),
        ("gap_check", "relay", "records expired unread", "lost"),
    ],
)
def test_the_checker_fails_when_a_safeguard_is_off(stack, safeguard, publisher, fault_name, count_name):
    config = RunConfig(1, publisher, consumer=f"apps.sabotaged:no_{safeguard}")
    result = run_drill(stack, config, (fault_name,), finding_timeout_seconds=1)
    assert getattr(result.counts, count_name) > 0 and result.violations
