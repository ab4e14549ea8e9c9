"""Each parser refuses an input with an error for its caller, or reads it as another would."""

import contextlib
import gzip
import json
import math
import re
import types
import zlib

import msgpack
import numpy as np
import pytest
from google.protobuf import text_format
from google.protobuf.message import DecodeError
from numpy.lib._function_base_impl import _parse_gufunc_signature
from tritonclient.grpc import model_config_pb2, service_pb2

import opyard
from fuzz import grammars
from fuzz.mutations import anything, array, mutated, mutated_bytes, spliced, text, written
from fuzz.rounds import fuzz
from opyard import Spec
from opyard._core.dtypes import FLOATS, INTEGERS
from opyard._core.errors import to_problem
from opyard._core.wire import frames
from opyard._core.wire.chunked import Assembler
from opyard._core.wire.graphs import decode_graph, encode_graph
from opyard._core.wire.tensors import decode_tensor
from opyard._core.wire.unpacking import CONTAINER_WEIGHT, Census
from opyard_service.api.formats.json_parsing import decode_json
from opyard_service.api.kserve.compression import inflated
from opyard_service.api.transports.grpc.wire import delimited_fields
from opyard_service.native import abi
from opyard_service.publishing.repository.config import read_settings
from opyard_service.registry.conditions import Condition, Expression
from opyard_service.registry.definitions import OpDefinition, define
from opyard_service.registry.facts import facts_of, facts_of_dtype, names_for
from opyard_service.registry.gufunc import Gufunc
from opyard_service.registry.op import Call
from opyard_service.registry.snapshot import Snapshot
from server.doors import frame, unframe
from support.kserve import raw_request

REFUSED = object()
MEMORY = 2**16


def parsed(parser, *given):
    try:
        return parser(*given)
    except opyard.Error as error:
        assert 400 <= error.status < 500
        msgpack.packb(to_problem(error))
        return REFUSED
    except Exception as error:
        error.add_note(f"The input: {given!a:.2000}")
        raise


def packable(rng):
    while True:
        with contextlib.suppress(OverflowError, UnicodeError, TypeError):
            return frame(grammars.message(rng))


def assembled(data, step):
    """The message as a frame again. It may take only the memory that its prefix declares."""
    taken = []

    def allocate(shape, dtype):
        taken.append(math.prod(shape) * dtype.itemsize)
        assert sum(taken) <= min(MEMORY, frames.PREFIX.unpack_from(data)[2])
        return np.zeros(shape, dtype)

    assembler = Assembler(allocate, MEMORY)
    for start in range(0, len(data), step):
        assembler.feed(data[start : start + step])
    return frame(assembler.finish())


def test_frames():
    def check(rng):
        whole = packable(rng)
        _, length, payload = frames.PREFIX.unpack_from(whole)
        header = mutated_bytes(rng, whole[frames.PREFIX.size :][:length])
        fitted = frames.PREFIX.pack(frames.MAGIC, len(header), payload) + header
        data = rng.choice([fitted + whole[len(whole) - payload :], mutated_bytes(rng, whole)])
        assert assembled(whole, 2**20) == whole
        again = parsed(assembled, data, 2**20)
        assert parsed(assembled, data, rng.randint(1, 40)) == again
        assert again is REFUSED or frame(unframe(again)) == again
        return again is not REFUSED

    fuzz(check, 600)


def test_the_census_of_msgpack():
    def check(rng):
        whole = packable(rng)
        data = whole[frames.PREFIX.size :][: frames.PREFIX.unpack_from(whole)[1]]
        data, seen = rng.choice([data, mutated_bytes(rng, data)]), []
        try:
            hooks = {"list_hook": seen.append, "object_pairs_hook": seen.append}
            msgpack.unpackb(data, raw=True, strict_map_key=False, **hooks)
        except ValueError:
            Census(rng.randrange(1000)).count(data)
            return False
        count = sum(len(each) + CONTAINER_WEIGHT for each in seen)
        census = Census(count)
        for end in sorted({rng.randrange(len(data)), len(data)}):
            census.count(data[:end])
        assert census.items == count, data
        return True

    fuzz(check, 400)


def test_json_and_gzip():
    def check(rng):
        plain = json.dumps(grammars.graph(rng, 0)).encode()
        pieces = [b"[", b"{", b'"', b",", b"\\ud800", b"1e999", b"9" * 5000, b"\xff", b"\0", b"-"]
        data = spliced(rng, plain, pieces)
        if (document := parsed(decode_json, data)) is not REFUSED:
            assert repr(document) == repr(json.loads(data))
        packed = mutated_bytes(rng, gzip.compress(plain, mtime=0) * rng.randint(1, 2))
        whole = parsed(lambda body: b"".join(inflated(body, "gzip")), packed)
        with contextlib.suppress(OSError, EOFError, zlib.error):
            expected = gzip.decompress(packed)
            # Python also takes nothing at all, zeros at the end, and a header with odd flags.
            assert whole in (expected, REFUSED)
            return document is not REFUSED
        assert whole is REFUSED
        return document is not REFUSED

    fuzz(check, 300)


def test_tensors():
    def check(rng):
        x = array(rng)
        theirs = {b"nd": True, b"type": x.dtype.str, b"shape": [*x.shape], b"data": x.tobytes()}
        theirs[b"kind"] = b""
        forms = [written(x), written(x, binary=True), written(x)["data"], theirs]
        assert decode_tensor(rng.choice(forms[:2]), np.empty).tobytes() == x.tobytes()
        given = mutated(rng, [rng.choice(forms)])[0]
        found = parsed(decode_tensor, given, np.empty)
        if isinstance(found, np.ndarray) and isinstance(given, dict) and "shape" in given:
            assert Spec.of(found) == Spec(given["shape"], given["dtype"])
        return found is not REFUSED

    fuzz(check, 600)


def test_graphs():
    def check(rng):
        document = grammars.graph(rng)
        decode_graph(document)
        if (graph := parsed(decode_graph, mutated(rng, document))) is REFUSED:
            return False
        earlier = set()
        for node in graph.nodes:
            assert {ref.node for ref in node.refs()} <= earlier and node.name not in earlier
            earlier.add(node.name)
        stored = json.dumps(encode_graph(graph))
        assert decode_graph(json.loads(stored)).digest == graph.digest, stored
        return True

    fuzz(check, 400)


def op_of(signature, inputs=None, attrs=()):
    return define("t.op", 1, OpDefinition(signature, inputs, dict(attrs)), Snapshot(), ())[0]


def by_python(source, spec):
    """Only for what our own grammar wrote. None, if it makes no sense of this call."""
    facts = {"dtype": spec.dtype.name, "ndim": spec.ndim, "size": spec.size}
    x = types.SimpleNamespace(**facts, shape=spec.shape, value=None)
    names = {**facts, "x": x, "out": x, "inputs": 1, "floats": FLOATS, "integers": INTEGERS}
    with contextlib.suppress(IndexError, ZeroDivisionError):
        return eval(source, names)
    return None


@pytest.mark.filterwarnings("ignore:invalid .* literal", "ignore:invalid escape")
def test_conditions():
    op = op_of("()->()")

    def check(rng):
        spec, source = Spec.of(array(rng)), grammars.condition(rng)
        facts = facts_of(Call(op, [spec], {}))
        if (condition := parsed(Condition, source)) is not REFUSED:
            assert (condition.first_unmet(facts) is None) == bool(by_python(source, spec)), source
        count = by_python(arithmetic := grammars.number(rng), spec)
        expected = REFUSED if count is None or not 0 <= count < 2**63 else (count,)
        assert parsed(lambda: Expression(arithmetic).counts(facts)) == expected, arithmetic

        spoiled = spliced(rng, rng.choice([source, arithmetic]), grammars.CONDITION_PIECES)
        spoiled = (
            grammars.pumped(rng, rng.choice(["1", "size", "("])) if rng.random() < 0.2 else spoiled
        )
        condition = parsed(Condition, spoiled)
        if condition is REFUSED or not condition.names <= names_for(op):
            return False
        for lookup in (facts, facts_of_dtype("float32"), facts_of_dtype(None)):
            assert parsed(lambda _, f: condition.first_unmet(f), spoiled, lookup) is not REFUSED
        parsed(lambda text: Expression(text).counts(facts), spoiled)
        return True

    fuzz(check, 400)


def test_signatures():
    def check(rng):
        source = grammars.signature(rng)
        Gufunc.parse(source)
        source = rng.choice([source, spliced(rng, source, grammars.SIGNATURE_PIECES)])
        if (gufunc := parsed(Gufunc.parse, source)) is REFUSED:
            return False
        assert _parse_gufunc_signature(source) == ([*gufunc.inputs], [*gufunc.outputs])
        if (op := parsed(op_of, source)) is not REFUSED:
            samples = parsed(lambda _: list(op.sample_rule(np.dtype("int8"))), source)
            for sample in [] if samples is REFUSED else samples:
                call = Call(op, sample.args, {})
                assert len(call.outputs) == len(gufunc.outputs) and call.axes
            specs = [Spec.of(array(rng)) for _ in gufunc.inputs]
            parsed(lambda *_: Call(op, specs, {}).outputs, source, specs)
        return True

    fuzz(check, 300)


def test_the_header_of_a_native_kernel_has_only_the_names_of_attributes():
    def header(op):
        return abi.header(Call(op, [Spec((), "int8")], {}), "c")

    def check(rng):
        name, default = text(rng), rng.choice([anything(rng), text(rng)])
        if (op := parsed(op_of, "()->()", [text(rng)], {name: default})) is REFUSED:
            return False
        assert re.fullmatch("[A-Za-z_][A-Za-z0-9_]*", name)
        plain = op_of("()->()", attrs={"PLAIN": "" if isinstance(default, str) else default})
        assert header(op) in (header(plain).replace("PLAIN", x) for x in (name, f"{name}_"))
        return True

    fuzz(check, 300)


def test_a_fault_a_hang_and_a_one_sided_fuzzer_each_fail(monkeypatch):
    monkeypatch.setattr("fuzz.rounds.SECONDS", 0)
    with pytest.raises(ExceptionGroup) as caught:
        fuzz(lambda rng: parsed(lambda n: 1 // n, rng.randrange(2)), 100)
    (fault,) = caught.value.exceptions
    assert isinstance(fault, ZeroDivisionError) and "FUZZ_SEED=" in fault.__notes__[-1]
    with pytest.raises(pytest.fail.Exception, match="hangs"):
        fuzz(lambda _: re.match("(a+)+b", "a" * 99), 1, hang_seconds=0.01)
    with pytest.raises(AssertionError):
        fuzz(lambda _: False, 3)


def test_the_fields_of_a_protobuf():
    whole = raw_request("add", "1", x1=np.ones(40), x2=np.ones(0)).SerializeToString()

    def check(rng):
        data = mutated_bytes(rng, whole)
        fields = parsed(lambda: list(delimited_fields(data)))
        try:
            expected = service_pb2.ModelInferRequest.FromString(data).raw_input_contents
        except DecodeError:
            return False
        # It takes no groups, which proto3 cannot send.
        if fields is not REFUSED:
            assert [data[at:end] for number, _, at, end in fields if number == 7] == expected
        return fields is not REFUSED

    fuzz(check, 300)


@pytest.mark.filterwarnings("ignore:invalid.* escape sequence")
def test_a_models_config(tmp_path):
    whole = """max_batch_size: 8 # rows
    input [{ name: "x" dims: [2, -1] reshape < shape: -1, shape: 2 > }]
    version_policy { latest { num_versions: 2 } } default_model_filename: 'a\\x41.onnx'"""
    pieces = [*"{}<>[]:;,'\"\\#\n-", "input", "dims: 1", "\\xff", "9" * 5000, "é"]

    def check(rng):
        (tmp_path / "config.pbtxt").write_text(config := spliced(rng, whole, pieces))
        ours = parsed(read_settings, tmp_path)
        with contextlib.suppress(text_format.ParseError):
            theirs = text_format.Parse(config, model_config_pb2.ModelConfig())
            if ours is not REFUSED:
                assert (ours.max_batch_size or 0) == theirs.max_batch_size
                assert [(x.name, x.dims) for x in ours.input] == [
                    (x.name, x.dims) for x in theirs.input
                ]
        return ours is not REFUSED

    fuzz(check, 200)
