"""Reinforcement learning: rollout, score and train."""
