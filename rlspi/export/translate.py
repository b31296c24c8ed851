"""C99 from a kernel's own Cython, so that what a controller does at run time is written once.

The source is a `.pxi` file in `rlspi/_ext/`, which a kernel includes. It computes in a type `real`
that whoever includes it defines, and keeps to the part of Cython that reads the same in C:

- `cdef enum`, `ctypedef struct` and `cdef inline ... noexcept nogil` functions;
- `cdef` declarations of one line, `if`, `for ... in range(...)` with fixed ends, `break`, `return`;
- arithmetic, comparisons, `&name`, casts written `<type>(...)`, and `//` between whole numbers;
- structs that are reached through a pointer, and `and`, `or` and `not` on truth values only.
"""

import ast
import re
import textwrap
from functools import cache
from importlib.resources import files

# Each operator's symbol, and how tightly it binds.
OPERATORS: dict[type, tuple[str, int]] = {
    **{ast.Or: ("||", 1), ast.And: ("&&", 1)},
    **{ast.Eq: ("==", 2), ast.NotEq: ("!=", 2), ast.Lt: ("<", 2), ast.LtE: ("<=", 2)},
    **{ast.Gt: (">", 2), ast.GtE: (">=", 2), ast.Add: ("+", 3), ast.Sub: ("-", 3)},
    **{ast.Mult: ("*", 4), ast.Div: ("/", 4), ast.FloorDiv: ("/", 4), ast.Mod: ("%", 4)},
    **{ast.USub: ("-", 5), ast.Not: ("!", 5), ast.Invert: ("&", 5)},
}
TIGHTEST = 6


@cache
def translate(name: str) -> str:
    """The C for `rlspi/_ext/NAME.pxi`."""
    tree = ast.parse(_as_python(files("rlspi._ext").joinpath(f"{name}.pxi").read_text("ascii")))
    return "\n\n".join(map(_statement, tree.body)) + "\n"


def _as_python(source: str) -> str:
    """Cython's own forms, disguised as Python."""
    if "~" in source:
        raise NotImplementedError("No C for ~, which stands in for & here")

    def enum(found: re.Match[str]) -> str:
        return f"b{'enum { ' + ', '.join(_lines(found[1])) + ' };'!r}\n"

    def struct(found: re.Match[str]) -> str:
        fields = "".join(f"    {line};\n" for line in _lines(found[2]))
        text = f"typedef struct {{\n{fields}}} {found[1]};"
        return f"b{text!r}\n"

    def function(found: re.Match[str]) -> str:
        signature = " ".join(found[1].split()).replace("( ", "(").replace(" )", ")")
        return f'with "static inline {signature}":'

    def declaration(found: re.Match[str]) -> str:
        return f"{found[1]}{found[2]!r}, {found[3].replace(' = ', ' := ').join('[]')}"

    for pattern, rule in (
        (r"^cdef enum:\n((?: .*\n)+)", enum),
        (r"^ctypedef struct (\w+):\n((?: .*\n)+)", struct),
        (r"^cdef inline ([^:]+) noexcept nogil:", function),
        (r"^( +)cdef ((?:const )?\w+ \*?)(.*)", declaration),
    ):
        source = re.sub(pattern, rule, source, flags=re.MULTILINE)
    return re.sub(r"<(\w+)>\(", r"cast(\1, ", re.sub(r"(?<=[( ])&(?=\w)", "~", source))


def _lines(block: str) -> list[str]:
    return [line.strip() for line in block.splitlines() if not line.strip().startswith("#")]


def _block(body: list[ast.stmt]) -> str:
    return "{\n" + textwrap.indent("\n".join(map(_statement, body)), "    ") + "\n}"


def _statement(node: ast.stmt) -> str:
    match node:
        case ast.Expr(ast.Constant(bytes(text))):
            return text.decode()
        case ast.Expr(ast.Constant(str(text))):
            return "/* " + re.sub(r"\n *", "\n * ", text.strip()).replace(" \n", "\n") + " */"
        case ast.Expr(ast.Tuple([ast.Constant(str(kind)), ast.List(names)])):
            return kind + ", ".join(map(_expression, names)) + ";"
        case ast.Expr(value):
            return _expression(value) + ";"
        case ast.With([ast.withitem(ast.Constant(str(signature)))], body):
            return f"{signature}\n{_block(body)}"
        case ast.Assign(targets, value):
            return " = ".join(map(_expression, [*targets, value])) + ";"
        case ast.AugAssign(target, operator, value):
            return f"{_expression(target)} {OPERATORS[type(operator)][0]}= {_expression(value)};"
        case ast.Return(value):
            return f"return {_expression(value)};" if value else "return;"
        case ast.Break():
            return "break;"
        case ast.If(test, body, other):
            otherwise = f" else {_block(other)}" if other else ""
            return f"if ({_expression(test)}) {_block(body)}{otherwise}"
        case ast.For(ast.Name(i), ast.Call(ast.Name("range"), ends), body, []):
            given = [_expression(end, 3) for end in ends]
            start, stop, step = ("0", *given, "1") if len(given) == 1 else (*given, "1")[:3]
            if step in ("1", "-1"):
                before, advance = ("<", "++") if step == "1" else (">", "--")
                return f"for ({i} = {start}; {i} {before} {stop}; {i}{advance}) {_block(body)}"
    raise NotImplementedError(f"No C for: {ast.unparse(node)}")


def _expression(node: ast.expr, least: int = 0) -> str:
    """In brackets if it binds less tightly than `least`."""
    binding = TIGHTEST
    match node:
        case ast.Name(text):
            pass
        case ast.Constant(int(number)):
            text = str(int(number))
        case ast.Constant(float(fraction)):
            text, binding = f"(real){fraction!r}", 5
        case ast.Attribute(owner, field):
            text = _expression(owner, TIGHTEST) + (".", "->")[isinstance(owner, ast.Name)] + field
        case ast.Subscript(array, index):
            text = f"{_expression(array, TIGHTEST)}[{_expression(index)}]"
        case ast.Call(ast.Name("cast"), [ast.Name(kind), value]):
            text, binding = f"({kind}){_expression(value, TIGHTEST)}", 5
        case ast.Call(ast.Name(name), arguments, []):
            text = f"{name}({', '.join(map(_expression, arguments))})"
        case ast.NamedExpr(ast.Name(name), value):
            text = f"{name} = {_expression(value)}"
        case ast.UnaryOp(sign, value):
            symbol, binding = OPERATORS[type(sign)]
            text = symbol + _expression(value, TIGHTEST)
        case ast.BinOp(left, operator, right) if type(operator) in OPERATORS:
            symbol, binding = OPERATORS[type(operator)]
            text = f"{_expression(left, binding)} {symbol} {_expression(right, binding + 1)}"
        case ast.Compare(left, [relation], [right]):
            symbol, binding = OPERATORS[type(relation)]
            text = f"{_expression(left, binding + 1)} {symbol} {_expression(right, binding + 1)}"
        case ast.BoolOp(connective, values):
            symbol, binding = OPERATORS[type(connective)]
            text = f" {symbol} ".join(_expression(value, binding + 1) for value in values)
        case ast.IfExp(test, then, other):
            text, binding = (
                "{} ? {} : {}".format(*(_expression(e, 1) for e in (test, then, other))),
                0,
            )
        case _:
            raise NotImplementedError(f"No C for: {ast.unparse(node)}")
    return text if binding >= least else f"({text})"
