"""`tokenloom doctor`: whether this machine can run a recipe."""
