# This workflow has been checked with actionlint, and has not run.
name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  # The CUDA kernels are compiled too, and run on the simulated grid.
  linux:
    strategy:
      fail-fast: false
      matrix:
        torch: ["2.11.0", "2.14.1", "2.16.0"]
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    env:
      TORCH: ${{ matrix.torch }}
      # On a machine without a GPU, make would otherwise leave the CUDA kernels out.
      FORCE_CUDA: "1"
      TORCH_CUDA_ARCH_LIST: "9.0"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # The linters know the types of one release.
      - if: matrix.torch == '2.14.1'
        run: .ci/run
      - if: matrix.torch != '2.14.1'
        run: make cuda-toolkit test

  # These build and test the CPU kernels only.
  arm:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04-arm, macos-15]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make test-some ARGS="-n 2"
