"""Tests node joins, removals and failures in a cluster, under a load that verifies every reply.

Each scenario asserts its invariants and returns a summary of its measurements. None asserts a duration.
"""
