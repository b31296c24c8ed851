"""One improvement of RLSPI: from a copy of the statistics to a checked policy.

Everything here is in scaled units, in which each box has a half-width of 1, and in costs.
Each module imports only from those before it:

    outcome > prediction > steady, riccati > regulation > search > check > regulator
    > manifold > world > values, audit > > lookahead > propose
"""
