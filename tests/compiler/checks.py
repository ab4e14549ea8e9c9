"""Running a function as generated kernels alone."""

from support.devices import LOOPS


def generated(yard, function, *args):
    """The result, and the steps, which are all generated kernels."""
    with yard.profile() as steps:
        found = yard.jit(function, out="numpy")(*args)
    steps = [step for step in steps if "view" not in step.kernel]
    assert {step.kernel for step in steps} == {LOOPS}
    return found, steps
