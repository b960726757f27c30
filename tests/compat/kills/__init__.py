"""Kills the server at random times and verifies its data after each restart."""
