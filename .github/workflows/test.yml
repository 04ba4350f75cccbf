name: test

on: [push, pull_request]

permissions:
  contents: read

jobs:
  readme:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, ubuntu-24.04-arm, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
      - if: runner.os != 'Windows'
        run: |
          make demo
          make test
      - if: runner.os == 'Windows'
        shell: cmd
        run: |
          py -3.14 -m venv .venv && .venv\Scripts\pip install -c constraints.txt -e ".[dev,track]" && .venv\Scripts\darknet-py demo
      - if: runner.os == 'Windows'
        shell: cmd
        run: .venv\Scripts\pytest -n auto
