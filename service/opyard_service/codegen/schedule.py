"""Ordering a nest's statements into sweeps over the row.

A fold's result is known only after a whole sweep, so what reads it belongs to a later one.
"""

from typing import NamedTuple

from opyard_service.codegen.nest import Fold, Load, Lookup, Nest, Running, Store


class Sweep(NamedTuple):
    before: list[int]
    """Statements that are the same all along the row, and so run once."""
    body: list[int]
    recalled: list[int]
    """Values that an earlier sweep computed and kept."""
    folds: list[int]
    stores: list[Store]


class Schedule(NamedTuple):
    sweeps: list[Sweep]
    after: list[int]
    stores: list[Store]
    """Those that write one value for the row."""
    kept: list[int]
    """Values that are held for each element of the row, from one sweep to a later one."""


def schedule(nest: Nest, *, keeps: tuple[type, ...]) -> Schedule:
    """`keeps` are the kinds of statement to hold for a later sweep. Others run again there."""
    statements = nest.statements
    varies: list[bool] = []
    stage: list[int] = []  # how many sweeps must end before a statement can run
    for statement in statements:
        is_fold = isinstance(statement, Fold)
        moves = isinstance(statement, Running) or (
            isinstance(statement, Load | Lookup) and not nest.operands[statement.operand].per_row
        )
        varies.append(not is_fold and (moves or any(varies[arg] for arg in statement.args)))
        stage.append(max((stage[arg] for arg in statement.args), default=0) + is_fold)

    folds = [index for index, each in enumerate(statements) if isinstance(each, Fold)]
    once = [i for i, each in enumerate(statements) if not varies[i] and not isinstance(each, Fold)]
    along = [s for s in nest.stores if not nest.operands[s.operand].per_row]
    stored = (stage[arg] + 1 for store in along for arg in store.args)
    count = max([*(stage[i] for i in folds), *stored], default=0)

    sweeps: list[Sweep] = []
    computed: set[int] = set()
    for number in range(count):
        due = [index for index in folds if stage[index] == number + 1]
        # All stores wait for the last sweep, so an output may take an input's memory.
        stores = along if number == count - 1 else []
        wanted = [*(statements[i].args[0] for i in due), *(arg for x in stores for arg in x.args)]
        body: set[int] = set()
        recalled: set[int] = set()
        while wanted:
            index = wanted.pop()
            if index in computed:
                recalled.add(index)
            elif varies[index] and index not in body:
                body.add(index)
                wanted += statements[index].args
        computed |= {index for index in body if isinstance(statements[index], keeps)}
        before = [index for index in once if stage[index] == number]
        sweeps.append(Sweep(before, sorted(body), sorted(recalled), due, stores))

    return Schedule(
        sweeps,
        after=[index for index in once if stage[index] >= count],
        stores=[store for store in nest.stores if store not in along],
        kept=sorted({index for sweep in sweeps for index in sweep.recalled}),
    )
