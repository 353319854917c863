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
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Keep the real engines and models that the tests download
        uses: actions/cache@v4
        with:
          path: ~/.cache/engine-doctor-tests
          key: tests-${{ matrix.python }}-${{ hashFiles('tests/**/*.py') }}
          restore-keys: tests-${{ matrix.python }}-
      - name: Allow the user namespaces in which machines are simulated
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: .ci/run
