"""One improvement of RLSPI: from a copy of its data to a verified policy.

A `ControlProblem` is a model, a cost and limits. A designer turns it into a control law, and
`verify` turns that into a `Candidate` or a `DesignError`. Everything is in scaled units and in
costs. docs/architecture.md states the problem.

| task | problem | designer |
|---|---|---|
| hold a steady state | `regulation` | `regulator`, from `lqr` by `search` |
| swing up, or reach a goal | `reaching` | `global_policy`, by `training` and real `episodes` |
"""
