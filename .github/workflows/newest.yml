name: newest releases
'on':
  workflow_dispatch: {}
  schedule:
  - cron: 0 2 * * *
permissions:
  contents: read
jobs:
  parity:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
    - uses: actions/checkout@v5
      with:
        persist-credentials: false
    - name: Run parity on the newest torch, DeepSpeed, transformers, accelerate and trl
      run: |
        python3 -m venv "$RUNNER_TEMP/nox"
        "$RUNNER_TEMP/nox/bin/python" -m pip install nox
        "$RUNNER_TEMP/nox/bin/nox" -s tests-full -- tests/real/test_newest.py
