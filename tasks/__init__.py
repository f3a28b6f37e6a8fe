"""The work, one folder per subject."""
