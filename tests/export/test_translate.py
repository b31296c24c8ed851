"""The C that is made from a kernel's Cython."""

import ast

import pytest

from rlspi.export import translate


def c_of(source):
    return "\n".join(map(translate._statement, ast.parse(translate._as_python(source)).body))


@pytest.mark.parametrize(
    ("cython", "c"),
    [
        ("a = b - (c - d) * -e", "a = b - (c - d) * -e;"),
        ("a = b / (c * d) - (e + f)", "a = b / (c * d) - (e + f);"),
        ("a = -(-b)", "a = -(-b);"),
        ("a = (b if c else d) + 0.5", "a = (c ? b : d) + (real)0.5;"),
        ("a = not (b < c and d or e)", "a = !((b < c && d) || e);"),
        ("f(&c.part, <int>(c.part.size + 1))", "f(&c->part, (int)(c->part.size + 1));"),
        ("for i in range(n, 0, -1):\n    break", "for (i = n; i > 0; i--) {\n    break;\n}"),
    ],
)
def test_brackets_and_operators_keep_their_meaning(cython, c):
    assert c_of(cython) == c


@pytest.mark.parametrize("cython", ["a, b = b, a", "a = b < c < d", "a = b**2", "f(a=1)"])
def test_what_would_mean_something_else_in_c_is_refused(cython):
    with pytest.raises(NotImplementedError):
        c_of(cython)
