"""Applications of job queue libraries, which use the server at SERVER_URL with their default settings."""
