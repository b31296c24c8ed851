"""`python -m rlspi`."""

from rlspi.cli import main

raise SystemExit(main())
