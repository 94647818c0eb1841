"""Robust accuracy: the cascade of attacks, and the checks on it."""
