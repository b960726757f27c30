"""Sends the same random commands to Larder and to Redis, and compares the replies."""
