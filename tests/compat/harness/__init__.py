"""Server process management and a RESP client, shared by the compatibility, fault, kill and soak tests."""
