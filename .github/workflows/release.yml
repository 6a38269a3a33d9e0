# Publishes the image of a tag vX.Y.Z as X.Y.Z, sha-COMMIT and latest. See docs/deploy/upgrade.md.
name: Release

on:
  push:
    tags: ["v[0-9]+.[0-9]+.[0-9]+"]

permissions:
  contents: read
  packages: write

defaults:
  run:
    shell: bash

jobs:
  build:
    strategy:
      matrix:
        include:
          - { processor: amd64, runner: ubuntu-24.04 }
          - { processor: arm64, runner: ubuntu-24.04-arm }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Build
        run: |
          docker build --file docker/Dockerfile --tag candidate \
            --build-arg VERSION="${GITHUB_REF_NAME#v}" --build-arg REVISION="$GITHUB_SHA" \
            --label org.opencontainers.image.source="$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" .
      - name: Check that the tag names the program's version
        run: diff <(echo "zeroshot-target ${GITHUB_REF_NAME#v}") <(docker run --rm candidate --version)
      - name: Try the Compose files
        run: tests/infra/compose/try --image candidate
      - name: Push
        env:
          TOKEN: ${{ secrets.GITHUB_TOKEN }}
          PROCESSOR: ${{ matrix.processor }}
        run: |
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
          part=ghcr.io/${GITHUB_REPOSITORY,,}:sha-$GITHUB_SHA-$PROCESSOR
          docker tag candidate "$part"
          docker push "$part"

  publish:
    needs: build
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
          fetch-depth: 0 # for every tag
      - name: Join the processors' images under the release's tags
        env:
          TOKEN: ${{ secrets.GITHUB_TOKEN }}
        run: |
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
          image=ghcr.io/${GITHUB_REPOSITORY,,}
          tags=(--tag "$image:${GITHUB_REF_NAME#v}" --tag "$image:sha-$GITHUB_SHA")
          # A fix to an older version must not take latest back to a server that refuses newer storages.
          highest=$(git tag --sort version:refname | grep -E '^v[0-9]+\.[0-9]+\.[0-9]+$' | tail -n 1)
          if [[ $GITHUB_REF_NAME == "$highest" ]]; then
            tags+=(--tag "$image:latest")
          fi
          docker buildx imagetools create "${tags[@]}" "$image:sha-$GITHUB_SHA"-{amd64,arm64}
