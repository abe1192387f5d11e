"""Finds out why a model does not load, and says what to do about it."""
