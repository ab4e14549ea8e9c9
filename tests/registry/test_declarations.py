"""What a registry refuses, and how it says so."""

import re

import pytest

from opyard import AlreadyExists, Array, Rejected, Spec
from opyard._array.symbol import xp
from opyard_service.registry.declarations import Library
from opyard_service.registry.registry import Registry
from registry.declaring import marker, unary, with_builtins


def test_a_second_op_of_one_name_names_both_origins():
    library = Library()

    @library.op("t.twice")
    def first(x: Spec): ...

    @library.op("t.twice")
    def second(x: Spec, y: Spec): ...

    with pytest.raises(AlreadyExists) as error:
        Registry(library)
    origins = re.findall(r"registry/test_declarations\.py:\d+", str(error.value))
    assert origins == [second.origin, first.origin]
    assert first.origin != second.origin


def a_kernel(library):
    marker(library, "t.a", "same", 1)


def an_expander(library):
    library.expander("t.a")(lambda x: -x)


def an_adaptation(library):
    library.adaptation("t.a", target="negative", device="cpu")


def an_overload(library):
    @library.function("t.a")
    def scaled(x: Array, by: int): ...


@pytest.mark.parametrize("declare", [a_kernel, an_expander, an_adaptation, an_overload])
def test_a_key_is_taken_once(declare):
    library, again = Library(), Library()
    unary(library, "t.a")
    declare(library)
    registry = with_builtins(library)
    declare(again)
    with pytest.raises(AlreadyExists, match=r"t\.a, from \S+: it is already registered, from \S+"):
        registry.register(again)


def test_an_overload_cannot_repeat_its_ops_own_signature():
    library = Library()
    unary(library, "t.a")

    @library.function("t.a")
    def renamed(other: Array): ...

    with pytest.raises(AlreadyExists):
        Registry(library)


def plain(x: Spec): ...
def named_like_the_output(out: Spec): ...
def attribute_first(n: int, x: Spec): ...
def variadic_first(xs: list[Spec], y: Spec): ...
def untyped(x: Spec, n): ...
def oddly_typed(x: Spec, n: [int]): ...
def unresolved(x: "Nowhere"): ...  # noqa: F821
def bad_default(x: Spec, n: int = 1.5): ...
def starred(*xs: Spec): ...
def input_by_name_only(*, x: Spec): ...
def attribute_by_position_only(x: Spec, n: int, /): ...


BROKEN_OPS = [
    (named_like_the_output, {}, "'out' is used twice"),
    (plain, {"outputs": ("a", "a")}, "'a' is used twice"),
    (plain, {"outputs": ("a/b",)}, "cannot name"),
    (plain, {"outputs": ()}, "at least one output"),
    (plain, {"outputs": ("a", "b"), "variadic_output": True}, "stands alone"),
    (plain, {"dtypes": ["float33"]}, "float33"),
    (plain, {"non_contigous": True}, "no option 'non_contigous'"),
    (attribute_first, {}, "Inputs come before attributes"),
    (variadic_first, {}, "Only the last input"),
    (untyped, {}, "`n` is neither"),
    (oddly_typed, {}, "unhashable"),
    (unresolved, {}, "Nowhere"),
    (bad_default, {}, "n must be Int"),
    (starred, {}, "xs"),
    (input_by_name_only, {}, "by position"),
    (attribute_by_position_only, {}, "by name"),
]


@pytest.mark.parametrize(("infer", "rules", "reason"), BROKEN_OPS)
def test_a_broken_op_can_be_declared_and_is_refused_when_loaded(infer, rules, reason):
    library = Library()
    library.op("t.broken", **rules)(infer)
    with pytest.raises(Rejected, match=rf"The op t\.broken, from \S+: .*{reason}"):
        Registry(library)


def test_all_broken_declarations_are_reported_together_and_none_is_added():
    registry, library = with_builtins(Library()), Library()
    before = registry.snapshot
    unary(library, "t.fine")
    unary(library, "add")
    library.op("t.untyped")(untyped)
    library.function("t.backwards")(attribute_first)
    marker(library, "t.fine", "unparsed", 1, when="size >")
    marker(library, "t.fine", "misnamed", 1, when="sise > 1")
    marker(library, "t.fine", "wordy", 1, priority="high")
    marker(library, "t.fine", "misspelled", 1, priorty=1)
    library.adaptation("t.fine", target="t.nowhere")
    library.adaptation("t.fine", target="abs", device="cpu", constants={"y": None})
    library.adaptation("t.fine", target="abs", device="cuda", stage="later")
    with pytest.raises(Rejected, match="10 declarations are broken") as error:
        registry.register(library)
    causes = ["op add", "t.untyped", "t.backwards", "'size >'", "'sise'", "'high'", "'priorty'"]
    for cause in [*causes, "'t.nowhere'", "'y'", "'later'"]:
        assert cause in str(error.value)
    assert registry.snapshot is before
    assert "t.fine" not in before.ops


def test_a_snapshot_does_not_see_later_declarations():
    library, later = Library(), Library()
    unary(library, "t.a")
    marker(library, "t.a", "first", 1)
    marker(later, "t.a", "second", 2)
    registry = Registry(library)
    before = registry.snapshot
    registry.register(later)
    assert [kernel.name for kernel in before.kernels["t.a"]] == ["first"]
    assert [kernel.name for kernel in registry.snapshot.kernels["t.a"]] == ["first", "second"]


def test_a_kernel_is_an_orphan_until_its_op_arrives():
    library, later = Library(), Library()
    marker(library, "t.late", "early", 1)
    registry = Registry(library)
    (report,) = registry.orphans()
    assert re.match(r"The kernel early of t\.late, from \S+ is for an op that does not", report)
    unary(later, "t.late")
    registry.register(later)
    assert registry.orphans() == []


def test_an_orphans_condition_is_checked_when_its_op_arrives():
    library, later = Library(), Library()
    marker(library, "t.late", "early", 1, when="y.ndim == 2")
    registry = Registry(library)
    unary(later, "t.late")
    with pytest.raises(Rejected, match=r"nothing named 'y\.ndim'"):
        registry.register(later)


def two_ops():
    library = Library()
    unary(library, "t.a")
    unary(library, "t.b")
    return library


def test_an_expander_that_uses_its_own_op_is_a_cycle():
    library = two_ops()
    library.expander("t.a")(lambda x: xp["t.a"](-x))
    with pytest.raises(Rejected, match=r"cycle: t\.a -> t\.a"):
        with_builtins(library)


def test_a_cycle_is_found_when_a_later_adaptation_closes_it():
    library, later = two_ops(), Library()
    library.expander("t.a")(lambda x: xp["t.b"](x))
    registry = with_builtins(library)
    later.adaptation("t.b", target="t.a", device="cpu")
    with pytest.raises(Rejected, match=r"cycle: (t\.[ab]) -> t\.[ab] -> \1"):
        registry.register(later)


def test_a_cycle_is_looked_for_in_a_sample_that_the_validator_accepts():
    library = two_ops()
    library.expander("t.a", when="ndim == 2")(lambda x: xp["t.a"](x.mT).mT)
    with pytest.raises(Rejected, match="cycle"):
        with_builtins(library)


def test_opposite_adaptations_are_a_cycle_only_on_one_device():
    def load(first, second):
        library = two_ops()
        library.adaptation("t.a", target="t.b", device=first)
        library.adaptation("t.b", target="t.a", device=second)
        return Registry(library)

    assert len(load("cpu", "cuda").snapshot.adaptations) == 2
    for devices in [("cpu", "cpu"), (None, "cuda"), (None, None)]:
        with pytest.raises(Rejected, match="cycle"):
            load(*devices)


def test_an_expander_that_crashes_is_reported():
    library = two_ops()
    library.expander("t.a")(lambda x: {}["missing"])
    with pytest.raises(Rejected, match=r"expander of t\.a, .* 'missing'"):
        Registry(library)


def test_an_expander_needs_its_op_to_have_samples():
    library = Library()
    unary(library, "t.a", sample_rule=None)
    library.expander("t.a")(lambda x: x)
    with pytest.raises(Rejected, match="needs samples"):
        Registry(library)
