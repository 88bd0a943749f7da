# The lints, the tests and the dependency advisories, on each pull request.
name: Checks

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

concurrency:
  group: checks-${{ github.ref }}
  cancel-in-progress: true

defaults:
  run:
    shell: bash

env:
  RUSTUP_TOOLCHAIN: "1.95"
  CARGO_INCREMENTAL: "0"

jobs:
  lint:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --component clippy,rustfmt
      - run: scripts/lint
      - name: Check the dependencies against the advisory database
        if: ${{ !cancelled() }}
        run: |
          PATH=$(scripts/install-tools):$PATH
          cargo deny --locked check advisories

  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      # A node needs cgroup v1, which hosted runners lack. Any other skip is a failure.
      - name: Run every test but those on a node
        run: |
          CI=false bash scripts/test | tee "$RUNNER_TEMP/test.log"
          awk '/^SKIPPED / && !/^SKIPPED tests on a node/ { print "::error::" $0; failed = 1 } END { exit failed }' \
            "$RUNNER_TEMP/test.log"
