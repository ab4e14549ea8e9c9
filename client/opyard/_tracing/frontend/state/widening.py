"""Scalars that stand for a Python number in a loop's first step, and for NumPy's 64-bit one later.

That changes no result until one meets a narrower dtype, which a Python number would not widen. The
function is then traced again, and that loop keeps the two kinds apart.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from opyard._array.array import Array
from opyard._array.number import type_of
from opyard._array.symbol import is_number
from opyard._core.dtypes import result_type
from opyard._tracing.frontend.state.aliases import Hazard


class Widened:
    def __init__(self) -> None:
        self._sites: dict[int, tuple[Array, Hashable]] = {}

    def note(self, scalar: Array, site: Hashable) -> None:
        self._sites[id(scalar)] = scalar, site

    def site_of(self, value: Any) -> Hashable | None:
        return self._sites.get(id(value), (None, None))[1]

    def follow(self, operands: Sequence[Any], result: Any, *, is_operator: bool) -> None:
        """An operator gives a Python number for Python's own, and so one more of these."""
        ours = [each for each in operands if id(each) in self._sites]
        if not ours or not isinstance(result, Array):
            return
        others = [x for x in operands if id(x) not in self._sites and not is_number(x)]
        if is_operator and not others:
            self.note(result, self.site_of(ours[0]))
        dtypes = [x.dtype for x in others if isinstance(x, Array | np.ndarray | np.generic)]
        for each in ours if dtypes else ():
            as_python: Any = type_of(each)
            if as_python is bool:
                continue
            if result_type(as_python, *dtypes) != result_type(each.dtype, *dtypes) == result.dtype:
                raise Hazard(self.site_of(each))
