name: Static binaries

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install 1.95 --profile minimal && rustup override set 1.95
      - run: .ci/release
      - run: target/dist/eip --on "stdio:target/dist/envd stdio" run -- uname -m
      - run: pipx run maturin build --profile dist --locked --out ../target/dist
        working-directory: envd
      - uses: actions/upload-artifact@v4
        with:
          name: eip-${{ runner.arch }}
          path: |
            target/dist/eip-*
            target/dist/*.whl
