name: Test

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

defaults:
  run:
    shell: bash

jobs:
  unit-and-install:
    name: Node ${{ matrix.node }} on ${{ matrix.os }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, ubuntu-24.04-arm, macos-latest, windows-latest]
        node: [20, 24]
        include:
          - { os: ubuntu-latest, node: 22 }
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-node@v5
        with:
          node-version: ${{ matrix.node }}
      - run: npm ci
      - run: npm start
      - run: npm test
      - run: npm run test:sweeps
      - run: npm run test:install -- test/install/git.test.ts
        if: ${{ !cancelled() }}

  native:
    name: The native backend on ${{ matrix.os }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    # `auto` does not take native code on Windows on Arm, so a failure there reaches only those who ask for it.
    continue-on-error: ${{ matrix.os == 'windows-11-arm' }}
    strategy:
      fail-fast: false
      matrix:
        os: [macos-latest, macos-15-intel, windows-latest, windows-11-arm]
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-node@v5
        with:
          node-version: 24
      - run: npm ci
      - run: npm start -- demo --backend native
      - run: npm start -- test-ops --backend native --threads 3
      - run: npm start -- test-ops grad --backend native
      - run: npx vitest run --config test/support/wine/vitest.config.ts test/windows
        if: ${{ matrix.os == 'windows-latest' }}

  without-shared:
    name: The suites that need no recorded cases
    runs-on: ubuntu-latest
    # Debian, whose packages .ci/install-tools names.
    container: node:20-bookworm
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - run: apt-get update && apt-get install -y python3-venv
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: npm ci
      - run: .ci/run unit lint types demo sweeps interpreted gradients tools bochs stress browser install windows
      - run: npm run test:heavy -- test/heavy/x64-encoder test/heavy/arm64-encoder
