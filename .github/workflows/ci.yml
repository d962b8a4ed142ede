name: CI

on:
  push:
    branches: [main]
  pull_request:
  # A new release of a dependency can break a commit that has not changed.
  schedule:
    - cron: "17 4 * * 1"

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  # Hosted runners have no GPU: kernels run in Triton's interpreter and compile for absent cards.
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: |
            pyproject.toml
            constraints.txt
      - run: .ci/run

  # Both ends of the supported range. A release of PyTorch may change the private names we use.
  versions:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { versions: oldest, python: "3.11" }
          - { versions: newest, python: "3.13" }
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: make test VERSIONS=${{ matrix.versions }}
