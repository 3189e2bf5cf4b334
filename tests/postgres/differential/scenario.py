"""A scenario is a set of handlers and the events for them. Each is a function of its arguments alone."""

import random
from dataclasses import dataclass

from postgres.differential import bulk_steps, orm_steps, pending_row_steps, plain_steps, state_steps  # noqa: F401 - they register their steps
from postgres.differential.step import STEPS, Step
from postgres.differential.tables import TRAITS, WRITE_METHODS, build_table_step
from postgres.differential.values import VALUES, build_type_step

_EVENT_COUNT = 60
_AGGREGATE_COUNT = 10


@dataclass(frozen=True)
class Scenario:
    seed: int
    orm: str | None
    handlers: dict[str, list[Step]]
    events: list[tuple[str, str]]  # aggregate id and event type; the index is the payload's `n`
    batch_types: frozenset[str] = frozenset()  # handled by `on_batch`

    @property
    def setup(self):
        steps = [step for steps in self.handlers.values() for step in steps]
        return list(dict.fromkeys(statement for step in steps for statement in step.setup))

    def describe(self):
        lines = [
            f"{'on_batch' if name in self.batch_types else 'on'}({name}): {'; '.join(step.name for step in steps)}"
            for name, steps in self.handlers.items()
        ]
        return "\n".join([f"seed={self.seed} orm={self.orm}", *lines])


def _generate_events(rng, types):
    """Types come in runs, because the engine's shortcuts apply to runs of similar writes."""
    events = []
    while len(events) < _EVENT_COUNT:
        event_type = rng.choice(types)
        events += [(f"a{rng.randrange(_AGGREGATE_COUNT)}", event_type) for _ in range(rng.choice([1, 1, 2, 5, 20]))]
    return events[:_EVENT_COUNT]


def _build_single_step_scenario(step, orm, seed):
    return Scenario(seed, orm, {"Only": [step]}, _generate_events(random.Random(seed), ["Only"]))


def build_step_scenario(name, orm=None, seed=0):
    return _build_single_step_scenario(STEPS[name], STEPS[name].orm or orm, seed)


def build_table_scenario(trait_name, method="insert", seed=0):
    return _build_single_step_scenario(build_table_step("items", [trait_name], method, 3), None, seed)


def build_type_scenario(column_type):
    return Scenario(0, None, {"Only": [build_type_step(column_type)]}, [(f"a{n}", "Only") for n in range(len(VALUES))])


def _generate_table_step(rng, table):
    trait_names = rng.sample(list(TRAITS), rng.choice([1, 2, 3])) if rng.random() < 0.6 else ["plain"]
    partitioning_names = [name for name in trait_names if TRAITS[name].options]
    trait_names = [name for name in trait_names if name not in partitioning_names[1:]]
    method = rng.choice(["insert"] * 4 + WRITE_METHODS)
    return build_table_step(table, trait_names, method, rng.choice([1, 1, 3, 20]))


def generate_scenario(seed, orm):
    rng = random.Random(f"{seed}/{orm}")
    candidates = [step for step in STEPS.values() if step.is_composable and step.orm in (None, orm)]
    groups = [
        [_generate_table_step(rng, f"table{index}") for index in range(3)],
        [step for step in candidates if step.is_stateless],
        [step for step in candidates if not step.is_stateless],
        [step for step in candidates if step.orm],
    ]
    pool = [step for group in groups for step in rng.sample(group, min(len(group), rng.choice([1, 2, 3])))]
    pool = list({step.name: step for step in pool}.values())
    handlers = {
        f"Type{index}": rng.sample(pool, rng.randint(1, min(len(pool), 4))) for index in range(rng.randint(1, 3))
    }
    batch_types = {
        name for name, steps in handlers.items() if all(s.is_stateless for s in steps) and rng.random() < 0.4
    }
    return Scenario(seed, orm, handlers, _generate_events(rng, list(handlers)), frozenset(batch_types))
