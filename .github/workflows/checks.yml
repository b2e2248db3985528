name: Checks

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  nox:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        session: [lint, types, native, tests, workflows]
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/tools
      - run: nox -s ${{ matrix.session }}
