name: Checks

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  nox:
    name: ${{ matrix.session }} on ${{ matrix.python }} ${{ matrix.system }}
    runs-on: ${{ matrix.system || 'ubuntu-24.04' }}
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        include:
          - { session: tests, python: "3.11", programs: true }
          - { session: tests, python: "3.13", programs: true }
          - { session: lowest, python: "3.11", programs: true }
          - { session: opengl, python: "3.11", programs: true }
          - { session: package, python: "3.13" }
          - { session: tests, python: "3.13", system: windows-2025 }
          - { session: tests, python: "3.13", system: macos-15 }
          - { session: package, python: "3.13", system: windows-2025 }
          - { session: package, python: "3.13", system: macos-15 }
          - { session: docs, python: "3.11" }
          - { session: lint, python: "3.11" }
          - { session: javascript, python: "3.11" }
          - { session: types, python: "3.11" }
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      # The runner has Chromium, and nox installs the Vulkan driver where it is needed.
      - name: Install nginx and EGL
        if: matrix.programs
        run: |
          sudo apt-get update -qq
          sudo apt-get install -y -qq --no-install-recommends \
            nginx libegl1 libegl-mesa0 libgl1-mesa-dri
      - name: Install SeaweedFS, an S3 server
        if: matrix.programs
        uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: s3
          create-args: -c conda-forge seaweedfs=4.18
      - run: echo "$MAMBA_ROOT_PREFIX/envs/s3/bin" >> "$GITHUB_PATH"
        if: matrix.programs
      - run: pip install nox
      - run: nox -s ${{ matrix.session }}
        env:
          # Where CI is set, tests fail without nginx and SeaweedFS, which only Linux is given.
          CI: ${{ !matrix.system && 'true' || '' }}
