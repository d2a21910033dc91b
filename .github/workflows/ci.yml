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
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - run: bash .ci/run
        env:
          # Set this repository variable to PyTorch's index of CPU builds, or the comparisons with it are left out.
          PIP_EXTRA_INDEX_URL: ${{ vars.TORCH_CPU_INDEX }}

  # What a user meets on the other systems, and the quick tests that need nothing of Linux's.
  platforms:
    strategy:
      fail-fast: false
      matrix:
        os: [windows-2025, macos-15, ubuntu-24.04-arm]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    defaults:
      run:
        shell: bash
    env:
      OPWRIGHT_DEVICE: cpu
      OPWRIGHT_TEST_DEVICES: cpu
    steps:
      - run: git config --global core.autocrlf false
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python -m pip install .
      - run: opwright devices
      - name: The README's first command
        run: opwright generate "Why is the sky blue?" --max-tokens 24 | grep -i blue
      - name: The checker's sample
        run: opwright check --device cpu
      - run: python -m pip install pytest pytest-xdist hypothesis safetensors
      - name: The portable quick tests
        # With CI=true the tests would demand Debian's software drivers.
        run: >-
          CI=false python -m pytest -q --numprocesses auto
          tests/ir tests/ops tests/check/test_{judge,planted_faults}.py
          tests/backends/test_{instructions,native_calls}.py
          tests/platforms/test_{calling_convention,processors}.py
