"""The commands, by subject. Each imports what it needs, so that `--help` and those that only read start quickly."""
