"""Scores for a finished model."""
