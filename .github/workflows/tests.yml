# To copy this into your project, keep the two jobs and put your own tox environments in them.
name: tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  cpu:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        environment:
          - cpu-oldest
          - cpu-newest
          - simcuda-oldest
          - simcuda-newest
          - simulated-gpus
          - libraries,torchtitan
          - torchrec
          - lint,type,docs
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
      TOXENV: ${{ matrix.environment }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install --constraint constraints.txt tox
      - run: tox

  gpu:
    # A runner with a GPU, and the label "gpu". Code from forks must not run on it. Tests that
    # need more GPUs are counted and left out, unless you promise them: tox -- --min-gpus 4
    if: github.event_name == 'push' && vars.HAS_GPU_RUNNER == 'true'
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        environment: [cuda-oldest, cuda-newest]
    env:
      TOXENV: ${{ matrix.environment }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install --constraint constraints.txt tox
      - run: tox
