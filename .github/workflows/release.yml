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
      - uses: actions/checkout@v7
      - run: rustup toolchain install 1.95 --profile minimal && rustup override set 1.95
      - name: Take the current glibc, since Ubuntu drops the source of a superseded one
        run: sudo apt-get update -qq && sudo apt-get install -qq libc6-dev
      - run: .ci/release
      - run: target/dist/eip --on "stdio:target/dist/envd stdio" run -- uname -m
      - run: >-
          pipx run build --wheel --outdir target/dist python
          -C profile=dist -C programs="$PWD/target/dist" -C build-args=--compatibility=pypi
      - name: Check that the wheel has the notices
        run: unzip -p target/dist/*.whl '*/NOTICES.txt' | cmp - target/dist/NOTICES.txt
      - uses: actions/upload-artifact@v7
        with:
          name: eip-${{ runner.arch }}
          path: |
            target/dist/eip-*
            target/dist/*.whl
