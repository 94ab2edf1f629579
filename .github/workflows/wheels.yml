# This workflow has been checked with actionlint, and has not run. It publishes nothing: the wheels
# are artifacts of the run.
name: Wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  # The container's glibc is that of PyTorch's own wheels.
  linux:
    strategy:
      fail-fast: false
      matrix:
        machine: [x86_64, aarch64]
        python: [cp310, cp311, cp312, cp313]
        torch: ["2.11.0", "2.14.1", "2.16.0"]
        build: ["", "+cpu"]
        exclude:
          - {python: cp310, torch: "2.16.0"}
    runs-on: ${{ matrix.machine == 'x86_64' && 'ubuntu-24.04' || 'ubuntu-24.04-arm' }}
    container: quay.io/pypa/manylinux_2_28_${{ matrix.machine }}
    timeout-minutes: 60
    env:
      PYTHON: /opt/python/${{ matrix.python }}-${{ matrix.python }}/bin/python
      TORCH: ${{ matrix.torch }}${{ matrix.build }}
      PIP_EXTRA_INDEX_URL: ${{ matrix.build && 'https://download.pytorch.org/whl/cpu' || '' }}
    steps:
      - uses: actions/checkout@v4
      - run: make wheel
      - run: .venv/bin/pip install dist/*.whl && .venv/bin/python -I -m torch_postops
      - uses: actions/upload-artifact@v4
        with:
          name: linux-${{ matrix.machine }}-${{ matrix.python }}-torch${{ env.TORCH }}
          path: dist/*.whl

  macos:
    strategy:
      fail-fast: false
      matrix:
        python: ["3.10", "3.11", "3.12", "3.13"]
        torch: ["2.11.0", "2.14.1", "2.16.0"]
        exclude:
          - {python: "3.10", torch: "2.16.0"}
    runs-on: macos-15
    timeout-minutes: 60
    env:
      TORCH: ${{ matrix.torch }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: make wheel
      - run: .venv/bin/pip install dist/*.whl && .venv/bin/python -I -m torch_postops
      - uses: actions/upload-artifact@v4
        with:
          name: macos-${{ matrix.python }}-torch${{ matrix.torch }}
          path: dist/*.whl
