"""Checks, measures and publishes any subject."""
