"""What this kind of machine has found out about a kernel, kept in the disk cache."""

import dataclasses
import datetime
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from opyard._core.reports import Report
from opyard._core.version import __version__
from opyard_service.native.sandbox import Sandbox
from opyard_service.publishing import formats
from opyard_service.publishing.contents import Contents
from opyard_service.publishing.verification.verifier import TRIALS_VERSION
from opyard_service.registry.call_classes import CallClass
from opyard_service.registry.forms import Form
from opyard_service.registry.timings import Key, Table, Timing
from opyard_service.store.session import Record


class KeptFindings:
    def __init__(self, catalog: Contents, sandbox: Sandbox) -> None:
        self._catalog, self._sandbox, self._cache = catalog, sandbox, sandbox.cpu.cache

    def forms(self, record: Record) -> frozenset[Form] | None:
        """Those that it passed, if it has been verified."""
        if not (kept := self._cache.read(self._path(record, ".verified"))):
            return None
        return frozenset(Form(tuple(dtypes), *traits) for dtypes, *traits in json.loads(kept))

    def report(self, record: Record) -> dict[str, Any] | None:
        kept = self._cache.read(self._path(record, ".report", record.kernel))
        return {**json.loads(kept), "version": record.version} if kept else None

    def keep_verdict(self, record: Record, forms: frozenset[Form], report: Report) -> None:
        now = datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        dated = {**dataclasses.asdict(report), "verified": now}
        self._cache.write(self._path(record, ".verified"), json.dumps(list(forms)).encode())
        self._cache.write(self._path(record, ".report", record.kernel), json.dumps(dated).encode())

    def timings(self, record: Record, rivals: Sequence[Record]) -> Table:
        kept, table = self._cache.read(self._timings_path(record, rivals)), {}
        for ((dtypes, attrs, shapes), *flags), timing in json.loads(kept or "[]"):
            call_class = CallClass(tuple(dtypes), attrs, tuple(map(tuple, shapes)))
            table[Key(call_class, *flags)] = timing and Timing(*timing)
        return table

    def keep_timings(self, record: Record, rivals: Sequence[Record], table: Table) -> None:
        text = json.dumps(list(table.items()))
        self._cache.write(self._timings_path(record, rivals), text.encode())

    def _timings_path(self, record: Record, rivals: Sequence[Record]) -> Path:
        return self._path(record, ".timings", *(each.definition for each in rivals))

    def _path(self, record: Record, suffix: str, *more: str) -> Path:
        """Equal kernels share a verdict, whatever their names."""
        defined = self._catalog.defined.get(record.op_key)
        language = formats.decode_kernel(record.definition).code.language
        parts = [__version__, str(TRIALS_VERSION), self._sandbox.identity(language)]
        parts += [record.op_key, record.definition, defined.record.definition if defined else ""]
        return self._cache.path("\n".join([*parts, *more]), suffix)
