"""The body of a global law: the library's own Cython, translated, with constant tables."""

from rlspi._ext.controller import sparse_fields
from rlspi._ext.poly import Polynomials
from rlspi.export.dialect import Body, Real, initialiser
from rlspi.export.translate import translate
from rlspi.policy.laws import LookaheadLaw, NetworkLaw
from rlspi.task import Task

# The struct of each law, and its sources.
SOURCES = frozendict(
    {NetworkLaw: ("Layers", "network"), LookaheadLaw: ("Lookahead", "sparse", "lookahead")}
)


def write(law: NetworkLaw | LookaheadLaw, task: Task, real: Real) -> Body:
    n, (struct, *sources) = task.n_states, SOURCES[type(law)]
    fields = {
        name: sparse_fields(value) if isinstance(value, Polynomials) else value
        for name, value in law.tables().items()
    }
    definitions = [f"typedef {real.name} real;\n", *map(translate, ["scalars", *sources])]
    definitions.append(
        f"static const {struct} law = {initialiser(fields, 'law', real, definitions)};"
    )
    statements = [f"real z[{n}], work[{law.kernel_for(task).work_size}];"]
    for i in range(n):
        statements.append(
            f"z[{i}] = {real.plus(f'x[{i}]', -law.origin[i])} / {real(law.scale[i])};"
        )
    statements.append("respond(&law, z, v, work);")
    for j in range(task.n_actions):
        action = real.plus(f"{real(law.scale[n + j])} * v[{j}]", law.origin[n + j])
        statements.append(f"v[{j}] = {action};")
    return Body(statements, definitions)
