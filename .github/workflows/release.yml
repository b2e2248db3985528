# Builds the wheels and proves them. It publishes nothing: the wheels are the run's artifacts.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheels:
    runs-on: ubuntu-24.04
    strategy:
      matrix:
        machine: [x86_64, aarch64]
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/tools
      - run: nox -s wheels -- ${{ matrix.machine }}
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.machine }}
          path: dist/*.whl

  matrix:
    needs: wheels
    runs-on: ubuntu-24.04
    strategy:
      fail-fast: false
      matrix:
        session: [lint, types, native, workflows, sanitizers, installs, example, compatibility, instruction_sets, aarch64]
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/tools
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - run: nox -s ${{ matrix.session }}

  # The repository variable GPU_RUNNER is the label of a runner with an NVIDIA GPU and compute-sanitizer.
  # Without it this job fails, as the sessions do without a GPU.
  gpu:
    needs: wheels
    runs-on: ${{ vars.GPU_RUNNER || 'ubuntu-24.04' }}
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/tools
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - run: nox -t cuda --stop-on-first-error
