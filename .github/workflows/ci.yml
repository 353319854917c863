name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.12"]
    container:
      image: python:${{ matrix.python }}-bookworm
      # Machines are simulated in mount namespaces, with overlays that need a real file system under /tmp.
      options: --privileged --tmpfs /tmp:exec
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Keep the real engines and models that the tests download
        uses: actions/cache@v4
        with:
          path: ~/.cache/engine-doctor-tests
          key: tests-${{ matrix.python }}-${{ hashFiles('tests/**/*.py') }}
          restore-keys: tests-${{ matrix.python }}-
      - run: .ci/run
