name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: requirements-*.txt
      - name: Allow the user namespaces in which tests mount small disks
        run: sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0
      - run: bash .ci/run checks

  platforms:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    container: # These tests unpack Debian 12's packages, and make namespaces and FUSE mounts.
      image: python:3.11-bookworm
      options: --privileged --tmpfs /tmp:exec,size=8g
    steps:
      - uses: actions/checkout@v4
      - run: bash .ci/run platforms
