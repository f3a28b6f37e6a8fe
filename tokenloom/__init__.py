"""Tokenloom."""
