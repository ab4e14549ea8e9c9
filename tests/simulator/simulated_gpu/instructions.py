"""Translate one PTX instruction to C.

A register is a union of every type. A rule takes each modifier that it honours, and one that is
left over is an error, so that nothing is ignored by accident.
"""

import re
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import isfinite

TYPE = re.compile(r"pred|[bus](?:8|16|32|64)|f32|f64|b?f16(?:x2)?")
SPECIAL = re.compile(r"%(?:n?(?:tid|ctaid)\.[xyz]|laneid|warpid)")
MANTISSA_BITS = {"f16": 10, "bf16": 7}
# Caching and ordering mean nothing when one thread runs at a time.
HINTS = re.compile(r"nc|c[agsv]|lu|w[bt]|L[12]::.*|volatile|weak|relaxed|acquire|release|acq_rel")
SCOPES = ("cta", "gpu", "sys")


class Untranslatable(Exception):
    """The PTX is invalid, or uses something that is not simulated."""


@dataclass
class Variable:
    """C expressions for a variable's address in PTX and, if it needs no check, on the host."""

    address: str
    pointer: str | None = None

    @classmethod
    def on_stack(cls, pointer: str) -> "Variable":
        return cls(f"(STACK_WINDOW + (u64){pointer})", pointer)


def identifier(name: str) -> str:
    return "ptx_" + name.replace("%", "P_").replace("$", "D_")


def literal(text: str) -> int:
    """Return the bits of an integer or floating-point constant."""
    return int(text[2:], 16) if text[:2].lower() in ("0f", "0d") else int(text.rstrip("U"), 0)


def width(kind: str) -> int:
    return 32 if kind == "pred" or kind.endswith("x2") else int(kind.lstrip("busf"))


def is_float(kind: str) -> bool:
    return "f" in kind


def c_type(kind: str) -> str:
    """Name the C type that holds the bits of a PTX type."""
    return kind if kind[0] in "su" or kind in ("f32", "f64") else f"u{width(kind)}"


def elements(operand: str) -> list[str]:
    return re.findall(r"[^\s,{}()|]+", operand)


class Instruction:
    """A parsed instruction, with the means to read and write its operands."""

    def __init__(self, text: str, names: Mapping, *, site: int) -> None:
        self.text, self.names, self.site = " ".join(text.split()), names, site
        parts = re.fullmatch(r"(?:@(!?[\w$%]+) )?([\w.:]+)(.*)", self.text)
        self.guard = parts[1]
        self.opcode, *suffixes = parts[2].split(".")
        self.types = [suffix for suffix in suffixes if TYPE.fullmatch(suffix)]
        self.modifiers = [suffix for suffix in suffixes if suffix not in self.types]
        self.type = self.types[-1] if self.types else ""
        self.operands = re.findall(r"\{.*?\}|\(.*?\)|[^,]+", parts[3].replace(" ", ""))
        self.ftz = bool(self.take("ftz"))

    def to_c(self) -> str:
        rules = FLOAT_RULES if is_float(self.type) and self.opcode in FLOAT_RULES else RULES
        try:
            code = rules[self.opcode](self)
        except (KeyError, ValueError, IndexError) as error:
            raise Untranslatable(f"unknown instruction: {self.text}") from error
        if self.modifiers:
            raise Untranslatable(f"unknown modifier .{self.modifiers[0]} in: {self.text}")
        return f"if ({self.read(self.guard, 'pred')}) {{ {code} }}" if self.guard else code

    def take(self, *choices: str) -> str:
        """Remove and return whichever of the modifiers is present, or return ""."""
        for choice in choices:
            if choice in self.modifiers:
                self.modifiers.remove(choice)
                return choice
        return ""

    def read(self, operand: str, kind: str) -> str:
        """Give an operand's bits as `c_type(kind)`."""
        held = c_type(kind)
        if operand.startswith("!"):
            return f"!{self.read(operand[1:], kind)}"
        if operand in self.names:
            variable = self.names[operand]
            return f"({held}){variable.address}" if variable else f"{identifier(operand)}.{held}"
        if SPECIAL.fullmatch(operand):
            return f"({held})sim.{operand[1:]}"
        if operand == "%clock64":
            return f"({held})__builtin_ia32_rdtsc()"
        if operand == "WARP_SZ":
            return "32"
        if held[0] == "f" and operand[:2].lower() not in ("0f", "0d"):
            return f"({held}){float(operand)}"
        bits = literal(operand) % 2**64
        if kind == "pred":
            return str(bits & 1)
        if held[0] != "f":
            return f"({held}){bits:#x}UL"
        written, code = ("f32", "<f") if operand[1] in "fF" else ("f64", "<d")
        (value,) = struct.unpack_from(code, struct.pack("<Q", bits))
        exact = value.hex() if isfinite(value) else f"(Register){{.u64 = {bits:#x}}}.{written}"
        return f"({held}){exact}"

    def sources(self, *kinds: str) -> list[str]:
        """Read all but the first operand, as `kinds` and then as the instruction's type."""
        padded = (*kinds, *[self.type] * 4)
        return [self.read(*pair) for pair in zip(self.operands[1:], padded, strict=False)]

    def write(self, value: str, kind: str = "", operand: str = "") -> str:
        """Set a register, by default the first operand. An integer is extended to fill it."""
        operand, held = operand or self.operands[0], c_type(kind or self.type)
        if operand == "_":
            return ""
        if self.names[operand] is not None:
            raise ValueError(f"{operand} is not a register")
        return f"{identifier(operand)}.{held if held[0] == 'f' else 'u64'} = ({held})({value});"

    def number(self, operand: str, kind: str, lane: int = 0) -> str:
        """Give an operand's value: a half is decoded, and a subnormal flushed if asked."""
        bits = self.read(operand, kind)
        if mantissa := MANTISSA_BITS.get(kind.removesuffix("x2")):
            return f"sim_widen({bits} >> {16 * lane}, {mantissa}, {self.flushes(kind):d})"
        return f"sim_flush({bits})" if self.flushes(kind) else bits

    def flushes(self, kind: str) -> bool:
        return self.ftz and (kind == "f32" or (self.opcode != "cvt" and "f16" in kind))

    def write_numbers(self, lanes: list[str], kind: str) -> str:
        """Round one value, or two for a packed type, into the first operand."""
        if self.take("sat"):
            lanes = [f"sim_saturate({value})" for value in lanes]
        if self.take("relu"):
            lanes = [f"sim_max({value}, 0, 1)" for value in lanes]
        if mantissa := MANTISSA_BITS.get(kind.removesuffix("x2")):
            halves = [f"sim_narrow({v}, {mantissa}, {self.flushes(kind):d})" for v in lanes]
            code = self.write(" | 65536u * ".join(halves), kind)
        elif kind == "f32":
            result = identifier(self.operands[0])
            code = self.write(f"sim_flush({lanes[0]})" if self.ftz else lanes[0], kind)
            # A card gives one NaN for float32, whereas x86 keeps payloads and sets the sign.
            code += f" if ({result}.f32 != {result}.f32) {result}.u32 = 0x7fffffff;"
        else:
            code = self.write(lanes[0], kind)
        mode = self.take("rn", "rz", "rm", "rp")
        if mode in ("", "rn"):
            return code
        return f"fesetround(ROUND_{mode}); {code} fesetround(ROUND_rn);"

    def pointer(self, operand: str, count: int = 1) -> str:
        """Declare `p`, the checked host address of `count` elements at a memory operand."""
        self.modifiers = [m for m in self.modifiers if not HINTS.fullmatch(m) and m not in SCOPES]
        space = self.take("global", "shared", "shared::cta", "local", "param", "const")
        base, _, offset = operand.strip("[]").partition("+")
        held, size = c_type(self.type), count * width(self.type) // 8
        variable = self.names.get(base)
        if variable and variable.pointer:
            return f"{held} *p = (void *)((u8 *){variable.pointer} + {offset or 0});"
        check = {"global": "global", "shared": "shared"}.get(space[:6], "generic")
        return f"{held} *p = sim_{check}({self.read(base, 'u64')} + {offset or 0}, {size});"


Rule = Callable[[Instruction], str]
RULES: dict[str, Rule] = {}
FLOAT_RULES: dict[str, Rule] = {}


def rule(*opcodes: str, table: dict[str, Rule] = RULES) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        table.update(dict.fromkeys(opcodes, function))
        return function

    return register


# Floating point

FLOAT_FORMULAS = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "fma": "__builtin_fma{f}({0}, {1}, {2})",
    "mad": "__builtin_fma{f}({0}, {1}, {2})",
    "neg": "-({0})",
    "abs": "__builtin_fabs{f}({0})",
    "min": "sim_min({0}, {1}, {keep_nan})",
    "max": "sim_max({0}, {1}, {keep_nan})",
    "rcp": "1 / {0}",
    "sqrt": "__builtin_sqrt{f}({0})",
    "rsqrt": "1 / __builtin_sqrt({0})",
    "sin": "__builtin_sin({0})",
    "cos": "__builtin_cos({0})",
    "tanh": "__builtin_tanh({0})",
    "lg2": "__builtin_log2({0})",
    "ex2": "__builtin_exp2({0})",
}


@rule(*FLOAT_FORMULAS, table=FLOAT_RULES)
def float_arithmetic(i: Instruction) -> str:
    formula = FLOAT_FORMULAS[i.opcode]
    if i.opcode in ("min", "max") and len(i.operands) != 3:
        raise ValueError("three inputs")
    if i.take("approx", "full") and i.ftz and i.type == "f64":
        formula = f"sim_high_word({formula.format('sim_high_word({0})')})"
    options = {"f": "f" * (i.type == "f32"), "keep_nan": int(bool(i.take("NaN")))}
    lanes = [
        formula.format(*(i.number(operand, i.type, lane) for operand in i.operands[1:]), **options)
        for lane in range(1 + i.type.endswith("x2"))
    ]
    return i.write_numbers(lanes, i.type)


@rule("copysign")
def copy_sign(i: Instruction) -> str:
    sign, magnitude = i.sources()
    return i.write(f"__builtin_copysign{'f' * (i.type == 'f32')}({magnitude}, {sign})")


@rule("testp")
def classify(i: Instruction) -> str:
    tests = {"finite": "isfinite", "infinite": "isinf", "notanumber": "isnan"}
    return i.write(f"!!__builtin_{tests[i.take(*tests)]}({i.sources()[0]})", "pred")


@rule("cvt")
def convert(i: Instruction) -> str:
    target, source = i.types
    values = [i.number(operand, source) for operand in reversed(i.operands[1:])]
    whole = {"rni": "nearbyint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
    if mode := i.take(*whole):
        values = [f"__builtin_{whole[mode]}({value})" for value in values]
    if is_float(target):
        return i.write_numbers(values, target)
    (value,) = values
    bits, signed = width(target), int(target[0] == "s")
    saturates = i.take("sat")
    if is_float(source):
        if_nan = 1 << (bits - 1) if source == "f64" or bits == 64 else 0
        value = f"sim_to_integer({value}, {bits}, {signed}, {if_nan}UL)"
    elif saturates:
        value = f"sim_clamp({value}, {bits}, {signed})"
    return i.write(value, target)


# Integers and bits

INTEGER_FORMULAS = {
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "cnot": "!{0}",
    "neg": "-{0}",
    "abs": "{0} < 0 ? -{0} : {0}",
    "min": "{0} < {1} ? {0} : {1}",
    "max": "{0} > {1} ? {0} : {1}",
    # A card traps neither on zero nor on the overflow of a division by -1.
    "div": "!{1} ? -1 : {signed} && {1} == -1 ? -{0} : {0} / {1}",
    "rem": "!{1} ? -1 : {signed} && {1} == -1 ? 0 : {0} % {1}",
    "popc": "sim_popc({0})",
    "clz": "sim_clz({0}, {bits})",
    "brev": "sim_brev({0}, {bits})",
    "bfe": "sim_bfe({0}, {1}, {2}, {bits}, {signed})",
    "bfi": "sim_bfi({0}, {1}, {2}, {3}, {bits})",
    "prmt": "sim_prmt({0}, {1}, {2})",
    "lop3": "sim_lop3({0}, {1}, {2}, {3})",
}


@rule(*INTEGER_FORMULAS)
def integer_arithmetic(i: Instruction) -> str:
    formula = INTEGER_FORMULAS[i.opcode]
    return i.write(formula.format(*i.sources(), bits=width(i.type), signed=int(i.type[0] == "s")))


@rule("not")
def invert(i: Instruction) -> str:
    return i.write(("!" if i.type == "pred" else "~") + i.sources()[0])


@rule("add", "addc", "sub", "subc", "mul", "mad", "madc")
def add_and_multiply(i: Instruction) -> str:
    bits, kind = width(i.type), i.type
    double = f"{kind[0]}{2 * bits}"
    part = i.take("lo", "hi", "wide")
    if part == "wide":
        kind = double
    terms = i.sources(i.type, i.type, kind)
    if part:
        product = f"({i.type if part == 'lo' else double}){terms[0]} * {terms[1]}"
        terms[:2] = [f"({product} >> {bits if part == 'hi' else 0})"]
    if i.opcode.endswith("c"):
        terms.append("carry")
    operator = " - " if i.opcode.startswith("sub") else " + "
    if not i.take("cc"):
        return i.write(operator.join(terms), kind)
    total = operator.join(f"(u128)(u{bits}){term}" for term in terms)
    return f"{{ u128 total = {total}; carry = total >> {bits} & 1; {i.write('total')} }}"


@rule("dp2a", "dp4a")
def dot_product(i: Instruction) -> str:
    a, b, total = i.sources()
    count, first = int(i.opcode[2]), 2 * (i.take("lo", "hi") == "hi")
    bits, (left, right) = 32 // count, (kind[0] for kind in i.types)
    for k in range(count):
        total += f" + ({left}{bits})({a} >> {bits * k}) * ({right}8)({b} >> {8 * (first + k)})"
    return i.write(total)


@rule("shl", "shr")
def shift(i: Instruction) -> str:
    value, amount = i.sources(i.type, "u32")
    operator = "<<" if i.opcode == "shl" else ">>"
    beyond = f"{value} < 0 ? -1 : 0" if i.type[0] == "s" and i.opcode == "shr" else "0"
    return i.write(f"{amount} < {width(i.type)} ? {value} {operator} {amount} : {beyond}")


@rule("shf")
def funnel_shift(i: Instruction) -> str:
    low, high, amount = i.sources()
    limits = {"wrap": f"({amount} & 31)", "clamp": f"({amount} < 32 ? {amount} : 32)"}
    amount, both = limits[i.take(*limits)], f"((u64){high} << 32 | {low})"
    directions = {"l": f"{both} << {amount} >> 32", "r": f"{both} >> {amount}"}
    return i.write(directions[i.take(*directions)])


@rule("bfind")
def find_bit(i: Instruction) -> str:
    (value,), bits = i.sources(), width(i.type)
    value = f"({value} < 0 ? ~{value} : {value})"
    zeros = f"sim_clz({value}, {bits})"
    found = zeros if i.take("shiftamt") else f"{bits - 1} - {zeros}"
    return i.write(f"{value} ? {found} : -1", "u32")


# Comparisons

ORDERED = {"eq": "==", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
UNSIGNED = {"lo": "<", "ls": "<=", "hi": ">", "hs": ">="}
OPPOSITES = {"neu": "==", "geu": "<", "gtu": "<=", "leu": ">", "ltu": ">="}
COMPARISONS = {
    **{name: f"{{0}} {operator} {{1}}" for name, operator in (ORDERED | UNSIGNED).items()},
    **{name: f"!({{0}} {operator} {{1}})" for name, operator in OPPOSITES.items()},
    "ne": "{0} < {1} || {0} > {1}",
    "equ": "!({0} < {1} || {0} > {1})",
    "num": "{0} == {0} && {1} == {1}",
    "nan": "{0} != {0} || {1} != {1}",
}


@rule("setp", "set")
def compare(i: Instruction) -> str:
    if i.type.endswith("x2"):
        raise ValueError("packed comparison")
    inputs = [i.number(operand, i.type) for operand in i.operands[1:3]]
    holds = COMPARISONS[i.take(*COMPARISONS)].format(*inputs)
    outcomes = [f"({holds})", f"!({holds})"]
    if joined := i.take("and", "or", "xor"):
        other = i.read(i.operands[3], "pred")
        outcomes = [f"({INTEGER_FORMULAS[joined].format(each, other)})" for each in outcomes]
    if i.opcode == "set":
        kind = i.types[0]
        if is_float(kind):
            return i.write_numbers(outcomes[:1], kind)
        return i.write(f"-{outcomes[0]}", kind)
    targets = zip(outcomes, elements(i.operands[0]), strict=False)
    return " ".join(i.write(outcome, "pred", target) for outcome, target in targets)


@rule("selp")
def select(i: Instruction) -> str:
    chosen, otherwise, condition = i.sources(i.type, i.type, "pred")
    return i.write(f"{condition} ? {chosen} : {otherwise}")


# Moves and memory


@rule("mov")
def move(i: Instruction) -> str:
    targets, sources = map(elements, i.operands)
    bits = width(i.type) // max(len(targets), len(sources))
    if len(sources) > 1:
        parts = [f"(u64){i.read(s, f'u{bits}')} << {bits * k}" for k, s in enumerate(sources)]
        return i.write(" | ".join(parts))
    value = i.read(sources[0], i.type)
    if len(targets) == 1:
        return i.write(value, operand=targets[0])
    return " ".join(i.write(f"{value} >> {bits * k}", f"u{bits}", t) for k, t in enumerate(targets))


@rule("cvta")
def convert_address(i: Instruction) -> str:
    (address,), to_space = i.sources(), i.take("to")
    if i.take("global", "local", "param", "const", "shared") != "shared":
        return i.write(address)
    return i.write(f"(u32){address}" if to_space else f"SHARED_WINDOW + (u32){address}")


@rule("isspacep")
def is_in_space(i: Instruction) -> str:
    window = f"({i.sources('u64')[0]} & WINDOW_MASK)"
    tests = {"shared": f"{window} == SHARED_WINDOW", "local": f"{window} == STACK_WINDOW"}
    tests["global"] = f"!({' || '.join(tests.values())})"
    return i.write(tests[i.take(*tests)], "pred")


@rule("ld", "ldu")
def load(i: Instruction) -> str:
    i.take("v2", "v4")
    targets = elements(i.operands[0])
    loads = " ".join(i.write(f"p[{k}]", operand=target) for k, target in enumerate(targets))
    return f"{{ {i.pointer(i.operands[1], len(targets))} {loads} }}"


@rule("st")
def store(i: Instruction) -> str:
    i.take("v2", "v4")
    values = elements(i.operands[1])
    stores = " ".join(f"p[{k}] = {i.read(value, i.type)};" for k, value in enumerate(values))
    return f"{{ {i.pointer(i.operands[0], len(values))} {stores} }}"


ATOMICS = {
    **{name: INTEGER_FORMULAS[name] for name in ("and", "or", "xor", "min", "max")},
    "add": "{0} + {1}",
    "exch": "{1}",
    "cas": "{0} == {1} ? {2} : {0}",
    "inc": "{0} >= {1} ? 0 : {0} + 1",
    "dec": "!{0} || {0} > {1} ? {1} : {0} - 1",
}


@rule("atom", "red")
def atomic(i: Instruction) -> str:
    target, address, *inputs = i.operands if i.opcode == "atom" else ["_", *i.operands]
    formula = ATOMICS[i.take(*ATOMICS)]
    if i.take("noftz"):
        how = f"{MANTISSA_BITS[i.type]}, 0"
        formula = f"sim_narrow(sim_widen({{0}}, {how}) + sim_widen({{1}}, {how}), {how})"
    new = formula.format("old", *(i.read(operand, i.type) for operand in inputs))
    update = f"{c_type(i.type)} old = *p; *p = {new}; {i.write('old', operand=target)}"
    return f"{{ {i.pointer(address)} {update} }}"


@rule("membar", "fence")
def fence(i: Instruction) -> str:
    i.modifiers.clear()
    return ";"


# Control and cooperation


@rule("bra")
def branch(i: Instruction) -> str:
    i.take("uni")
    return f"goto {identifier(i.operands[0])};"


@rule("brx")
def branch_by_index(i: Instruction) -> str:
    i.take("idx")
    i.take("uni")
    labels = enumerate(i.names[i.operands[1]])
    cases = " ".join(f"case {k}: goto {identifier(label)};" for k, label in labels)
    return f"switch ({i.read(i.operands[0], 'u32')}) {{ {cases} }}"


@rule("ret", "exit", "trap")
def leave(i: Instruction) -> str:
    i.take("uni")
    return {"ret": "return;", "exit": "sim_exit();", "trap": 'sim_fault(719, "trap");'}[i.opcode]


@rule("call")
def call(i: Instruction) -> str:
    i.take("uni")
    (name,) = [operand for operand in i.operands if not operand.startswith("(")]
    if name == "__assertfail":
        return 'sim_fault(710, "assertion failed");'
    passed = [item for operand in i.operands if operand != name for item in elements(operand)]
    return f"{identifier(name)}({', '.join(i.names[item].pointer for item in passed)});"


@rule("bar", "barrier")
def barrier(i: Instruction) -> str:
    i.take("cta")
    aligned = i.take("aligned") or i.opcode == "bar"
    site = i.site if aligned else 0
    if i.take("warp") and i.take("sync"):
        return f"sim_ballot({i.read(i.operands[0], 'u32')}, 0);"
    if i.take("sync") and i.operands == ["0"]:
        return f"sim_barrier({site}, 0);"
    i.take("red")
    _, _, vote = i.operands
    forms = {
        "popc": "sim_barrier({}, {})",
        "or": "!!sim_barrier({}, {})",
        "and": "!sim_barrier({}, !{})",
    }
    return i.write(forms[i.take(*forms)].format(site, i.read(vote, "pred")))


@rule("shfl")
def shuffle(i: Instruction) -> str:
    i.take("sync")
    got = f"sim_shuffle(SHUFFLE_{i.take('up', 'down', 'bfly', 'idx')}, {', '.join(i.sources())})"
    targets = zip(("got", "got >> 32"), elements(i.operands[0]), strict=False)
    return f"{{ u64 got = {got}; {' '.join(i.write(v, 'u32', t) for v, t in targets)} }}"


@rule("vote")
def vote(i: Instruction) -> str:
    i.take("sync")
    forms = {
        "ballot": "sim_ballot({1}, {0})",
        "any": "!!sim_ballot({1}, {0})",
        "all": "!sim_ballot({1}, !{0})",
    }
    return i.write(forms[i.take(*forms)].format(*i.sources("pred", "u32")))
