name: Tools
description: Python, nox and micromamba

runs:
  using: composite
  steps:
    - uses: actions/setup-python@v5
      with:
        python-version: "3.11"
    - uses: mamba-org/setup-micromamba@v2
      with:
        init-shell: none
    # PyPI's torch brings gigabytes of CUDA libraries that the tests do not use.
    - run: |
        pip install 'nox>=2025.2'
        echo PIP_EXTRA_INDEX_URL=https://download.pytorch.org/whl/cpu >> "$GITHUB_ENV"
      shell: bash
