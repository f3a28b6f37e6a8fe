"""Grading of generated code under the kernel's isolation."""
