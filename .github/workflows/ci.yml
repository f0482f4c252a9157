name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: |
            3.12
            3.13
      - uses: mamba-org/setup-micromamba@v3
      - run: rustup toolchain install 1.95 --component clippy,rustfmt && rustup override set 1.95
      - name: Let an ordinary user make a sandbox
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - name: Run the checks as root, which the cluster and the identity tests need
        run: sudo --preserve-env env "PATH=$PATH" "HOME=$HOME" .ci/run
