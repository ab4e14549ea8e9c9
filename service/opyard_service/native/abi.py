"""`opyard.h`, and the bytes that a kernel gets as its tensors and attributes."""

import struct
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple, TypeAlias

from opyard._core.dtypes import HALVES, name_of
from opyard._core.errors import InvalidValue, Rejected
from opyard._core.spec import MAX_RANK, Spec
from opyard_service.codegen import scalars
from opyard_service.registry.facts import attribute_of
from opyard_service.registry.op import Call, Op
from opyard_service.registry.signatures import Parameter

Language: TypeAlias = Literal["c", "cuda"]

VERSION = 1
TENSOR = struct.Struct(f"<3q{MAX_RANK}q")
MAX_ITEMS = 64  # of an attribute that is a list
MAX_TEXT_BYTES = 255

_HELPERS = (
    *("bits_of", "float_of", "pick", "choose", "choosef"),
    *("Power", "reduced_expf", "inline_expf", "exp_of_negativef", "inline_tanhf", "inline_erff"),
)
_COMPLEX = {"complex64": "float", "complex128": "double"}
_KEYWORDS = """
    alignas alignof asm auto bool case catch char const constexpr default delete do double enum
    explicit export extern false float friend goto inline int linux long mutable namespace new
    operator private protected public register restrict short signed sizeof static struct switch
    template this throw true typedef typename typeof union unix unsigned using virtual void volatile
"""


class _Field(NamedTuple):
    declaration: str
    pack: Callable[[Any], bytes]


def _list_of(ctype: str, code: str) -> _Field:
    def pack(value: Any) -> bytes:
        items = (value,) if isinstance(value, int) else value or ()
        if len(items) > MAX_ITEMS:
            raise InvalidValue(f"A native kernel takes lists of at most {MAX_ITEMS} numbers.")
        padding = [0] * (MAX_ITEMS - len(items))
        return struct.pack(f"<q{MAX_ITEMS}{code}", len(items), *items, *padding)

    return _Field(f"struct {{{{ int64_t size; {ctype} data[{MAX_ITEMS}]; }}}} {{}};", pack)


def _text(value: str | None) -> bytes:
    if len(encoded := (value or "").encode()) > MAX_TEXT_BYTES:
        raise InvalidValue(f"A native kernel takes strings of at most {MAX_TEXT_BYTES} bytes.")
    return encoded.ljust(MAX_TEXT_BYTES + 1, b"\0")


_INTEGER = _Field("int64_t {};", lambda value: struct.pack("<q", value or 0))
_REAL = _Field("double {};", lambda value: struct.pack("<d", 0 if value is None else value))
_FIELDS = {
    **dict.fromkeys(("Bool", "Int", "Axis"), _INTEGER),
    **dict.fromkeys(("Float", "Scalar"), _REAL),
    **dict.fromkeys(("Str", "DType"), _Field(f"char {{}}[{MAX_TEXT_BYTES + 1}];", _text)),
    **dict.fromkeys(("Ints", "Axes", "Shape"), _list_of("int64_t", "q")),
    "Floats": _list_of("double", "d"),
}


def check_op(op: Op) -> None:
    for each in op.signature.attributes:
        if each.type not in _FIELDS:
            raise Rejected(f"A native kernel cannot take the {each.type} attribute {each.name}.")


def tensors_of(call: Call) -> list[Spec | None]:
    return [*call.inputs, *call.outputs]


def header(call: Call, language: Language) -> str:
    """It depends on the op and on the call's dtypes, and on no size."""
    names = [f"in{at}" for at in range(len(call.inputs))]
    names += [f"out{at}" for at in range(len(call.outputs))]
    # An absent input has the first one's type, so that code which uses it still compiles.
    first = next(filter(None, tensors_of(call)))
    dtypes = [name_of((spec or first).dtype) for spec in tensors_of(call)]
    fields = [line for each in call.op.signature.attributes for line in _declared(each)]
    lines = [
        "#ifndef OPYARD_ABI",
        f"#define OPYARD_ABI {VERSION}",
        f"#define OPYARD_INPUTS {len(call.inputs)}",
        f"#define OPYARD_OUTPUTS {len(call.outputs)}",
        *(f"#define {name} opyard_{name.removeprefix('inline_')}" for name in _HELPERS),
        _preamble(language),
        *(line for pair in zip(names, dtypes, strict=True) for line in _typed(*pair, language)),
        f"typedef struct {{ void *data; int64_t size, ndim, shape[{MAX_RANK}]; }} Tensor;",
        f"typedef struct {{ {' '.join(fields) or 'int64_t none;'} }} Attrs;",
        'extern "C" __global__ void' if language == "cuda" else "int",
        "kernel(const Tensor *in, const Tensor *out, const Attrs *attrs, void *scratch);",
        *(f"#undef {name}" for name in (*_HELPERS, "INLINE", "MULADD", "UNROLLED")),
        "#endif\n",
    ]
    return "\n".join(lines)


def descriptors(call: Call) -> bytes:
    """Each `Tensor`, with no address yet, and then the `Attrs`."""
    parts = [
        TENSOR.pack(0, spec.size, spec.ndim, *spec.shape, *[1] * (MAX_RANK - spec.ndim))
        if spec
        else bytes(TENSOR.size)
        for spec in tensors_of(call)
    ]
    for each in call.op.signature.attributes:
        value = attribute_of(call, each.name)
        try:
            parts.append(_FIELDS[each.type].pack(value))
        except struct.error:
            raise InvalidValue(f"A native kernel cannot take {each.name}={value!r}.") from None
        parts += [_INTEGER.pack(value is not None)] * each.optional
    return b"".join(parts) + bytes(8)


def _preamble(language: Language) -> str:
    if language == "cuda":
        return scalars.headers("cuda.h") + (
            "__device__ int opyard_status;\n"
            "INLINE void opyard_fail(int code) { opyard_status = code; }"
        )
    includes = "".join(f"#include <{name}.h>\n" for name in ("math", "stdbool", "stddef", "stdint"))
    return f"{includes}#define INLINE static inline\n{scalars.headers('branchless.h')}"


def _typed(name: str, dtype: str, language: Language) -> Iterator[str]:
    yield f"#define {name.upper()}_IS_{dtype.upper()} 1"
    if part := _COMPLEX.get(dtype):
        ctype = f"{part} _Complex" if language == "c" else f"struct {{ {part} real, imag; }}"
    else:
        ctype = scalars.stored_type(dtype)
    yield f"typedef {ctype} {name}_t;"
    value = "float" if dtype in HALVES else f"{name}_t"
    yield f"INLINE {value} load_{name}({name}_t x) {{ return {scalars.loaded(dtype, 'x')}; }}"
    yield f"INLINE {name}_t store_{name}({value} x) {{ return {scalars.stored(dtype, 'x')}; }}"


def _declared(attribute: Parameter) -> list[str]:
    name = attribute.name + "_" * (attribute.name in _KEYWORDS.split())
    declaration = _FIELDS[attribute.type].declaration.format(name)
    return [declaration, *[f"int64_t has_{attribute.name};"] * attribute.optional]
