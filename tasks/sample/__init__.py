"""The stage `sample`, which draws answers to problems and keeps those that pass."""
