"""Prefect flows: what waits for what."""
