"""The measurements of docs/benchmarks.md. Run a module from the repository's root, as `python -m benchmarks.NAME`."""
