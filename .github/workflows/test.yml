name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
        python: ["3.11", "3.13"]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    env:
      MPLBACKEND: agg
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: The README's test command
        if: runner.os != 'Windows'
        run: python3 -m venv .venv && .venv/bin/pip install ".[test]" && .venv/bin/python -m pytest
      - name: The same, with Windows' paths
        if: runner.os == 'Windows'
        shell: bash
        run: python -m venv .venv && .venv/Scripts/pip install ".[test]" && .venv/Scripts/python -m pytest
