# docker build --file docker/Dockerfile --tag zeroshot-target .
# With --target all-agents, it also holds Copilot, Pi, OpenCode and Gemini CLI.
# Where no image registry is in reach, docker/build-local makes the two bases.
ARG RUST_IMAGE=rust:1.95-slim-trixie
ARG DEBIAN_IMAGE=debian:trixie-slim
ARG NODE_IMAGE=node:24-trixie-slim

# The manifests around empty crates. They change only when a dependency does.
FROM ${RUST_IMAGE} AS skeleton
WORKDIR /src
COPY . .
RUN mkdir /skeleton \
    && find . \( -name Cargo.toml -o -name Cargo.lock -o -name lib.rs -o -name main.rs \) \
        -exec cp --parents --target-directory /skeleton {} + \
    && find /skeleton -name lib.rs -exec truncate --size 0 {} + \
    && echo 'fn main() {}' | tee $(find /skeleton -name main.rs)

FROM ${RUST_IMAGE} AS build
WORKDIR /src
ENV CARGO_TARGET_DIR=/target
COPY --from=skeleton /skeleton .
RUN cargo build --release --locked
COPY . .
# Cargo compares times, and the real sources may be older than the empty crates it has built.
RUN find . -name '*.rs' -exec touch {} + \
    && cargo build --release --locked \
    && install -D /target/release/zeroshot-target /out/bin/zeroshot-target \
    && install -D --mode 644 LICENSE /out/share/doc/zeroshot-target/LICENSE

FROM ${DEBIAN_IMAGE} AS standard

ENV ZEROSHOT_TARGET_LISTEN=0.0.0.0:8080 \
    ZEROSHOT_TARGET_STORAGE=/var/lib/zeroshot
EXPOSE 8080
VOLUME /var/lib/zeroshot
HEALTHCHECK --interval=10s --timeout=5s --start-period=30s \
    CMD curl --fail --silent --show-error --noproxy '*' "http://127.0.0.1:${ZEROSHOT_TARGET_LISTEN##*:}/healthz"
# With -s, tini also reaps where it is not the first process, as under `docker run --init`.
ENTRYPOINT ["tini", "-s", "--", "zeroshot-target"]
CMD ["serve"]

# Each live run has a user ID of its own, from 50000 up. whoami, ssh and initdb want it to have a name.
RUN for n in $(seq 0 255); do \
        id=$((50000 + n)); \
        echo "zeroshot-run-$n:*:$id:$id::/nonexistent:/bin/bash" >>/etc/passwd; \
        echo "zeroshot-run-$n:*:$id:" >>/etc/group; \
    done

# Packages, here and in setup hooks, install without asking questions or starting services.
RUN printf '#!/bin/sh\nexit 101\n' >/usr/sbin/policy-rc.d \
    && chmod 755 /usr/sbin/policy-rc.d \
    && echo 'debconf debconf/frontend select Noninteractive' | debconf-set-selections \
    && apt-get update \
    && apt-get install --yes --no-install-recommends \
        build-essential \
        ca-certificates \
        curl \
        docker-buildx \
        docker-cli \
        docker-compose \
        git \
        git-lfs \
        nodejs \
        npm \
        openssh-client \
        pkgconf \
        procps \
        python-is-python3 \
        python3-dev \
        python3-pip \
        python3-venv \
        tini \
        unzip \
        xz-utils \
        zstd \
    && rm -rf /var/lib/apt/lists/*

# Links, because codex looks for its companion programs beside itself.
COPY docker/agents.txt /opt/agents/
RUN pip install --no-cache-dir --no-compile --no-deps --only-binary :all: --root-user-action ignore \
        --target /opt/agents --requirement /opt/agents/agents.txt \
    && ln -s /opt/agents/codex_cli_bin/bin/codex /opt/agents/claude_agent_sdk/_bundled/claude /usr/local/bin

COPY --from=build /out /usr/local

# Last, since a changed argument makes every later step run again.
ARG VERSION=unknown
ARG REVISION=unknown
LABEL org.opencontainers.image.title=zeroshot-target \
      org.opencontainers.image.version=${VERSION} \
      org.opencontainers.image.revision=${REVISION}

FROM ${NODE_IMAGE} AS npm-agents
COPY docker/npm-agents.txt /opt/npm-agents/
RUN grep -v '^#' /opt/npm-agents/npm-agents.txt | xargs npm install --global --prefix /opt/npm-agents \
    && install -D /usr/local/bin/node /opt/npm-agents/libexec/node

# Their Node.js is on no PATH: it does not hide a project's, and a project's does not replace it.
FROM standard AS all-agents
# Or OpenCode would download it into each home.
RUN apt-get update && apt-get install --yes --no-install-recommends ripgrep && rm -rf /var/lib/apt/lists/*
COPY --from=npm-agents /opt/npm-agents /opt/npm-agents
RUN home=$(mktemp -d) \
    && for name in copilot gemini opencode pi; do \
        program=/opt/npm-agents/bin/$name; \
        if head -c 64 "$program" | grep -aq '^#!.*node'; then program="/opt/npm-agents/libexec/node $program"; fi; \
        printf '#!/bin/sh\nexec %s "$@"\n' "$program" >"/usr/local/bin/$name" \
            && chmod 755 "/usr/local/bin/$name" \
            && HOME=$home "$name" --version || exit 1; \
    done \
    && rm -r "$home"

# The last stage is the default.
FROM standard
