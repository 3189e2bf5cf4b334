"""The fix for a connector, which depends on whether tailbox or a Kubernetes operator manages it."""

from tailbox.storage.publisher_state import Publisher

_OPERATOR_FIXES = frozendict(
    register="apply the output of `tailbox register --render` where the connector is managed",
    pause="set the connector's state to paused where it is managed (Strimzi: spec.state: paused)",
    stop="stop the connector where it is managed (Strimzi: spec.state: stopped; MSK Connect: delete it)",
    resume="set the connector's state to running where it is managed (Strimzi: spec.state: running)",
    restart="restart the task where it is managed (Strimzi: annotate it with strimzi.io/restart-task=0)",
    unregister="delete the connector where it is managed",
)


def format_fix(publisher: Publisher, command: str) -> str:
    """`tailbox COMMAND`, or the equivalent change where an operator would revert that command."""
    return _OPERATOR_FIXES[command] if publisher.operator_owned else f"tailbox {command}"
