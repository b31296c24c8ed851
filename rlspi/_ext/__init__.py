"""The compiled kernels. Their sources are in `_ext/` at the root of the project."""
