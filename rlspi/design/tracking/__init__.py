"""From a model and a `TrackingTask` to a verified law, in the model's scaled units.

`problem` is what `verify` asks of a law. `linear` gives a first gain, the observer and the margins,
`scheduling` bends that gain to the model and the limits, and `tuning` chooses among the results.
"""
