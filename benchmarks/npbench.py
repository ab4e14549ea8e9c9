"""Reading a suite of programs that is laid out as NPBench is, and that suite's rule for results."""

import importlib.machinery
import importlib.util
import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

_TOLERANCES = {"rtol": 1e-5, "atol": 1e-8, "norm_error": 1e-5}


class Program:
    """`bench_info/NAME.json` describes it. Each of its **forms** is a module, such as `numpy`."""

    def __init__(self, description: Path) -> None:
        self.name = description.stem
        self._info = info = json.loads(description.read_text())["benchmark"]
        self._folder = description.parents[1] / "npbench/benchmarks" / info["relative_path"]
        self.argument_names: Sequence[str] = info["input_args"]
        self.output_names: Sequence[str] = info.get("output_args", ())

    def arguments(self, size: str) -> list[Any]:
        known = dict(self._info["parameters"][size])
        if init := self._info.get("init"):
            made = getattr(self._module(""), init["func_name"])(*map(known.get, init["input_args"]))
            names = init["output_args"]
            known.update(zip(names, made if len(names) > 1 else [made], strict=True))
        return [known[name] for name in self.argument_names]

    def has(self, form: str) -> bool:
        return (self._folder / f"{self._info['module_name']}_{form}.py").exists()

    def function(self, form: str) -> Callable[..., Any]:
        return getattr(self._module(f"_{form}"), self._info["func_name"])

    def agrees(self, expected: Any, found: Any) -> bool:
        """In each element, or else in the norm. A program may state tolerances of its own."""
        rtol, atol, norm_error = (self._info.get(*each) for each in _TOLERANCES.items())
        if np.shape(expected) != np.shape(found):
            return False
        if np.allclose(expected, found, rtol, atol, equal_nan=True):
            return True
        difference = np.subtract(expected, found, dtype=np.result_type(expected, found, float))
        return bool(np.linalg.norm(difference) < norm_error * np.linalg.norm(expected))

    def _module(self, suffix: str) -> Any:
        package = self._info["relative_path"].replace("/", ".")
        name = f"npbench.benchmarks.{package}.{self._info['module_name']}{suffix}"
        return importlib.import_module(name)


def programs_in(checkout: Path) -> list[Program]:
    """From now on its modules can be imported. Nothing is written to it."""
    if not (descriptions := sorted(checkout.resolve().glob("bench_info/*.json"))):
        raise FileNotFoundError(f"{checkout} has no bench_info/*.json, as NPBench does.")
    sys.dont_write_bytecode = True
    # Its own __init__ would import the harness, and every package that this needs.
    package = importlib.util.module_from_spec(importlib.machinery.ModuleSpec("npbench", None))
    package.__path__ = [str(checkout.resolve() / "npbench")]
    sys.modules["npbench"] = package
    return list(map(Program, descriptions))
