"""On a worker: the ops and kernels that tasks bring with them, and what those kernels have done."""

import collections
from collections.abc import Sequence
from typing import TypeVar

from opyard._core.cache import Cache
from opyard._core.dtypes import NDArray
from opyard_service.cluster.payloads import Entry
from opyard_service.cluster.shards import KernelNews
from opyard_service.native.sandbox import Sandbox
from opyard_service.native.uploaded import Uploaded
from opyard_service.publishing import formats
from opyard_service.publishing.checks.checker import Checker
from opyard_service.publishing.checks.references import References
from opyard_service.publishing.checks.usage import Usage
from opyard_service.publishing.stored_kernel import kernel_of, label_of
from opyard_service.registry.declarations import Publication
from opyard_service.registry.definitions import define
from opyard_service.registry.op import Call, Op
from opyard_service.registry.registry import Registry, exchanged
from opyard_service.registry.snapshot import Snapshot
from opyard_service.runtime.bounds import Bounds
from opyard_service.runtime.hardware import Hardware
from opyard_service.runtime.planner import Planner
from opyard_service.runtime.weights import Weights
from opyard_service.store.session import Record

T = TypeVar("T")

_MOST_KERNELS = 256


class _Kernel:
    def __init__(self, record: Record, sandbox: Sandbox) -> None:
        self.record = record
        self.crashes, self.wrong_calls = collections.deque[str](), collections.deque[Call]()
        code = formats.decode_kernel(record.definition).code
        uploaded = Uploaded(label_of(record), code, sandbox, self.crashes.append)
        self.checker = Checker(uploaded, self.wrong_calls.append)


class Publications:
    def __init__(
        self, registry: Registry, hardware: Hardware, sandbox: Sandbox, bounds: Bounds
    ) -> None:
        self._registry, self._hardware, self._sandbox = registry, hardware, sandbox
        self._bounds = bounds
        self._kernels: Cache[tuple[int, str], _Kernel] = Cache(_MOST_KERNELS)

    def snapshot(self, entries: Sequence[Entry]) -> Snapshot:
        """The worker's own registry, with these."""
        if not entries:
            return self._registry.snapshot
        base, ops, new = self._registry.snapshot, dict[str, Op](), list[Publication | None]()
        references = References(self._planner(entries), self._hardware.cpu, lambda: snapshot)
        for record, published, _ in entries:
            if published:
                key, fresh = (record.revision, record.definition), _Kernel(record, self._sandbox)
                checker = self._kernels.setdefault(key, fresh).checker
                new.append(kernel_of(record, checker, references, published, None))
                continue
            definition = formats.decode_op(record.definition)
            callees = [ops[name] for name in definition.uses if "@" in name]
            op, expander = define(record.name, record.version, definition, base, callees)
            new += [ops.setdefault(op.key, op), expander]
        snapshot: Snapshot = exchanged(base, (), filter(None, new))
        return snapshot

    def crashes(self) -> list[tuple[Record, str]]:
        return [(x.record, why) for x in self._kernels.values() for why in _taken(x.crashes)]

    def news(self) -> list[KernelNews]:
        found = []
        for kernel in self._kernels.values():
            if (usage := kernel.checker.usage).calls or usage.mismatches:
                kernel.checker.usage = Usage()
                calls = [(x.inputs, x.attrs, x.scalars) for x in _taken(kernel.wrong_calls)]
                found.append(KernelNews(kernel.record, usage, calls))
        return found

    def _planner(self, entries: Sequence[Entry]) -> Planner:
        """For the bodies that kernels are checked against."""
        arrays = {digest: x for entry in entries for digest, x in entry.arrays.items()}

        def read_into(digest: str, array: NDArray) -> None:
            array[...] = arrays[digest]

        weights = Weights(read_into, self._hardware.cpu.pool)
        return Planner(self._registry, self._hardware, weights, self._bounds)


def _taken(queue: collections.deque[T]) -> list[T]:
    return [queue.popleft() for _ in range(len(queue))]
