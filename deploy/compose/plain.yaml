# The server and its runs in one container. See docs/deploy/compose.md.
name: zeroshot-target

services:
  server:
    image: ${ZEROSHOT_IMAGE:?name the image, as in ZEROSHOT_IMAGE=zeroshot-target:local}
    restart: unless-stopped
    ports:
      # Keep the address: whoever reaches this port is root in the container.
      - 127.0.0.1:${ZEROSHOT_PORT:-8080}:8080
    environment:
      ZEROSHOT_TARGET_MAX_RUNS: 8
    volumes:
      - data:/var/lib/zeroshot
    # The server takes up to 10 seconds to save the workspaces, after any ZEROSHOT_TARGET_DRAIN.
    stop_grace_period: 30s

volumes:
  data:
