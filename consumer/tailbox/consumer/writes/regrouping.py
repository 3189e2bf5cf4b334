"""Bringing together the writes of one target, where their order among the others cannot matter. No I/O."""

from collections.abc import Mapping, Sequence
from itertools import chain, combinations
from operator import itemgetter

from tailbox.consumer.writes.buffer import Target, Write
from tailbox.consumer.writes.catalog import Footprint, ForeignKey
from tailbox.consumer.writes.inserts import parse_insert


def _find_value_indexes(target: Target, columns: Sequence[str]) -> list[int] | None:
    """Return where a plain insert's values have these columns, or None if it is anything else."""
    shape = parse_insert(target)
    if shape is None or shape.conflict_clause or shape.columns is None or not set(columns) <= set(shape.columns):
        return None
    return list(map(shape.columns.index, columns))


def _follows_its_parents(writes: list[Write], parent: Target, child: Target, foreign_key: ForeignKey) -> bool:
    """Whether every child row refers to an earlier parent row, so that sending all parents first satisfies no more."""
    parent_indexes = _find_value_indexes(parent, foreign_key.referenced_columns)
    child_indexes = _find_value_indexes(child, foreign_key.columns)
    if parent_indexes is None or child_indexes is None:
        return False
    get_parent_key, get_child_key = itemgetter(*parent_indexes), itemgetter(*child_indexes)
    parent_keys = set()
    try:
        for target, values, _ in writes:
            if target == child:
                if get_child_key(values) not in parent_keys:
                    return False
            elif target == parent:
                parent_keys.add(get_parent_key(values))
    except TypeError, LookupError:  # an unhashable value, or parameters that do not fit the statement
        return False
    return True


def regroup_writes(
    writes: list[Write], footprints: Mapping[Target, Footprint], foreign_keys: Sequence[ForeignKey]
) -> list[Write]:
    """Every target must be inert, and `footprints` in the order of their first writes."""
    ordered: set[Target] = set()  # these stay in order among themselves
    linked_pairs = []
    for (earlier, earlier_footprint), (later, later_footprint) in combinations(footprints.items(), 2):
        if not earlier_footprint.isdisjoint(later_footprint):
            ordered |= {earlier, later}
        for key in foreign_keys:
            if key.table in earlier_footprint and key.referenced_table in later_footprint:
                ordered |= {earlier, later}
            elif key.table in later_footprint and key.referenced_table in earlier_footprint:
                linked_pairs.append({earlier, later})
                if not _follows_its_parents(writes, earlier, later, key):
                    ordered |= {earlier, later}
    while pair := next((pair for pair in linked_pairs if len(pair & ordered) == 1), None):
        ordered |= pair
    ordered_writes: list[Write] = []
    groups = {target: ordered_writes if target in ordered else [] for target in footprints}
    for write in writes:
        groups[write[0]].append(write)
    return [*chain.from_iterable(group for target, group in groups.items() if target not in ordered), *ordered_writes]
