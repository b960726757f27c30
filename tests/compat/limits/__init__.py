"""Random loads under random settings, which check the memory limit and the fairness between clients."""
