"""The identified model of a plant."""
