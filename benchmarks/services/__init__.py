"""Servers on loopback ports, which the benchmarks and the tests both run against."""
