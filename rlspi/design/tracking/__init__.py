"""From recorded rows and a `TrackingTask` to a verified law, in the model's scaled units.

`evidence` gives the models, and `present` the controller that made the log. They are frozen into a
`problem`, for which `select` chooses one law. `verify` passes or refuses that, on evidence which
the choice did not see, and `advice` says what test would mend a refusal. `tuning` runs these in
turn.
"""
