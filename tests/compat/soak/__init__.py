"""A long mixed workload on a full cache that verifies every reply, the memory limit and latency."""
