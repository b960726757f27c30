# One cache on 127.0.0.1:6379: docker compose -f docker/compose.yaml up
name: larder

services:
  larder:
    build:
      context: ..
      dockerfile: docker/Dockerfile
    image: larder
    environment:
      # Safe only because the port is published on loopback. To publish it further, set
      # LARDER_REQUIREPASS in place of this.
      LARDER_PROTECTED_MODE: "no"
    ports:
      - 127.0.0.1:6379:6379
    # The cache takes three quarters of this.
    mem_limit: 512m
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped
