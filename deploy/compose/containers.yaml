# The server, and a container for each run. See docs/deploy/compose.md.
name: zeroshot-target

services:
  server:
    image: ${ZEROSHOT_IMAGE:?name the image, as in ZEROSHOT_IMAGE=zeroshot-target:local}
    restart: unless-stopped
    ports:
      # Keep the address: with Docker's socket behind it, this port must be out of the runs' reach.
      - 127.0.0.1:${ZEROSHOT_PORT:-8080}:8080
    environment:
      ZEROSHOT_TARGET_PLACEMENT: docker
      # From .env. By default, as many as the host has memory for.
      ZEROSHOT_TARGET_MAX_RUNS:
    volumes:
      - data:/var/lib/zeroshot
      # Runs mount this one too, so it holds only the server's socket, program and trusted certificates.
      - link:/var/lib/zeroshot/link
      - /var/run/docker.sock:/var/run/docker.sock
    # The server takes up to 10 seconds to stop, after any ZEROSHOT_TARGET_DRAIN.
    stop_grace_period: 30s

volumes:
  data:
  link:
