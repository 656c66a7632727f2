name: Development versions of xarray, dask, zarr and wgpu

on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  upstream:
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - name: Install nginx and EGL
        run: |
          sudo apt-get update -qq
          sudo apt-get install -y -qq --no-install-recommends \
            nginx libegl1 libegl-mesa0 libgl1-mesa-dri
      - name: Install SeaweedFS, an S3 server
        uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: s3
          create-args: -c conda-forge seaweedfs=4.18
      - run: echo "$MAMBA_ROOT_PREFIX/envs/s3/bin" >> "$GITHUB_PATH"
      - run: pip install nox
      - run: nox -s upstream
