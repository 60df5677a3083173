# Written by `zeromatrix ci --write`. Change matrix.yaml and run that again, rather than editing this file.
name: zeromatrix
'on':
  workflow_dispatch: {}
  schedule:
  - cron: 0 0 * * *
  pull_request: {}
concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true
permissions:
  contents: read
defaults:
  run:
    shell: bash
jobs:
  plan:
    runs-on: ubuntu-latest
    outputs:
      jobs: ${{ steps.plan.outputs.jobs }}
      sessions: ${{ steps.plan.outputs.sessions }}
    steps:
    - uses: actions/checkout@v5
      with:
        persist-credentials: false
        fetch-depth: 2
    - name: Install zeromatrix
      run: |
        python3 -m venv --clear "$RUNNER_TEMP/zeromatrix"
        "$RUNNER_TEMP/zeromatrix/bin/python" -m pip install .
    - name: Choose the jobs
      id: plan
      env:
        FORK: ${{ !(github.event_name != 'pull_request' || github.event.pull_request.head.repo.full_name == github.repository) }}
      run: |
        options=()
        if [ "$GITHUB_EVENT_NAME" = pull_request ]; then options+=(--changed-since HEAD^); fi
        if [ "$FORK" = true ]; then options+=(--hosted-only); fi
        "$RUNNER_TEMP/zeromatrix/bin/zeromatrix" ci --github-output "${options[@]}"
  cpu-torch2_13:
    name: cpu-torch2.13
    needs: plan
    if: contains(fromJSON(needs.plan.outputs.jobs), 'cpu-torch2.13')
    runs-on:
    - ubuntu-latest
    timeout-minutes: 180
    steps:
    - uses: actions/checkout@v5
      with:
        persist-credentials: false
    - uses: actions/setup-python@v6
      with:
        python-version: '3.11'
    - name: Install zeromatrix
      run: |
        python3 -m venv --clear "$RUNNER_TEMP/zeromatrix"
        "$RUNNER_TEMP/zeromatrix/bin/python" -m pip install .
    - name: Name the Python
      id: python
      run: |
        versions=$({ python3 -V; python3.9 -V 2>/dev/null || true; } | cut -d' ' -f2 | paste -sd-)
        echo "versions=$versions" >> "$GITHUB_OUTPUT"
    - name: Cache the environments
      uses: actions/cache@v5
      with:
        path: ~/.cache/zeromatrix
        key: zeromatrix-cpu-torch2.13-${{ steps.python.outputs.versions }}-${{ hashFiles('matrix.yaml') }}
    - name: Run
      run: |
        "$RUNNER_TEMP/zeromatrix/bin/zeromatrix" run -j auto 'cpu-zero2(torch2.13)' 'cpu-zero3(torch2.13)' 'cpu-ops(torch2.13)'
    - name: Upload the results
      if: always()
      uses: actions/upload-artifact@v7
      with:
        name: results-cpu-torch2.13
        path: results/runs
        overwrite: true
  cpu-torch2_16:
    name: cpu-torch2.16
    needs: plan
    if: contains(fromJSON(needs.plan.outputs.jobs), 'cpu-torch2.16')
    runs-on:
    - ubuntu-latest
    timeout-minutes: 180
    steps:
    - uses: actions/checkout@v5
      with:
        persist-credentials: false
    - uses: actions/setup-python@v6
      with:
        python-version: '3.11'
    - name: Install zeromatrix
      run: |
        python3 -m venv --clear "$RUNNER_TEMP/zeromatrix"
        "$RUNNER_TEMP/zeromatrix/bin/python" -m pip install .
    - name: Name the Python
      id: python
      run: |
        versions=$({ python3 -V; python3.9 -V 2>/dev/null || true; } | cut -d' ' -f2 | paste -sd-)
        echo "versions=$versions" >> "$GITHUB_OUTPUT"
    - name: Cache the environments
      uses: actions/cache@v5
      with:
        path: ~/.cache/zeromatrix
        key: zeromatrix-cpu-torch2.16-${{ steps.python.outputs.versions }}-${{ hashFiles('matrix.yaml') }}
    - name: Run
      run: |
        "$RUNNER_TEMP/zeromatrix/bin/zeromatrix" run -j auto 'cpu-zero2(torch2.16)' 'cpu-zero3(torch2.16)'
    - name: Upload the results
      if: always()
      uses: actions/upload-artifact@v7
      with:
        name: results-cpu-torch2.16
        path: results/runs
        overwrite: true
  cpu-ipex2_8:
    name: cpu-ipex2.8
    needs: plan
    if: contains(fromJSON(needs.plan.outputs.jobs), 'cpu-ipex2.8')
    runs-on:
    - ubuntu-latest
    timeout-minutes: 180
    steps:
    - uses: actions/checkout@v5
      with:
        persist-credentials: false
    - uses: actions/setup-python@v6
      with:
        python-version: '3.11'
    - name: Install zeromatrix
      run: |
        python3 -m venv --clear "$RUNNER_TEMP/zeromatrix"
        "$RUNNER_TEMP/zeromatrix/bin/python" -m pip install .
    - name: Name the Python
      id: python
      run: |
        versions=$({ python3 -V; python3.9 -V 2>/dev/null || true; } | cut -d' ' -f2 | paste -sd-)
        echo "versions=$versions" >> "$GITHUB_OUTPUT"
    - name: Cache the environments
      uses: actions/cache@v5
      with:
        path: ~/.cache/zeromatrix
        key: zeromatrix-cpu-ipex2.8-${{ steps.python.outputs.versions }}-${{ hashFiles('matrix.yaml') }}
    - name: Run
      run: |
        "$RUNNER_TEMP/zeromatrix/bin/zeromatrix" run -j auto 'cpu-zero2(ipex2.8)' 'cpu-zero3(ipex2.8)'
    - name: Upload the results
      if: always()
      uses: actions/upload-artifact@v7
      with:
        name: results-cpu-ipex2.8
        path: results/runs
        overwrite: true
  cpu-torch2_3:
    name: cpu-torch2.3
    needs: plan
    if: contains(fromJSON(needs.plan.outputs.jobs), 'cpu-torch2.3')
    runs-on:
    - ubuntu-latest
    timeout-minutes: 180
    steps:
    - uses: actions/checkout@v5
      with:
        persist-credentials: false
    - uses: actions/setup-python@v6
      with:
        python-version: '3.11'
    - name: Install zeromatrix
      run: |
        python3 -m venv --clear "$RUNNER_TEMP/zeromatrix"
        "$RUNNER_TEMP/zeromatrix/bin/python" -m pip install .
    - name: Name the Python
      id: python
      run: |
        versions=$({ python3 -V; python3.9 -V 2>/dev/null || true; } | cut -d' ' -f2 | paste -sd-)
        echo "versions=$versions" >> "$GITHUB_OUTPUT"
    - name: Cache the environments
      uses: actions/cache@v5
      with:
        path: ~/.cache/zeromatrix
        key: zeromatrix-cpu-torch2.3-${{ steps.python.outputs.versions }}-${{ hashFiles('matrix.yaml') }}
    - name: Run
      run: |
        "$RUNNER_TEMP/zeromatrix/bin/zeromatrix" run -j auto 'cpu-zero2(torch2.3)' 'cpu-zero3(torch2.3)'
    - name: Upload the results
      if: always()
      uses: actions/upload-artifact@v7
      with:
        name: results-cpu-torch2.3
        path: results/runs
        overwrite: true
  cpu-ipex2_1:
    name: cpu-ipex2.1
    needs: plan
    if: contains(fromJSON(needs.plan.outputs.jobs), 'cpu-ipex2.1')
    runs-on:
    - ubuntu-latest
    timeout-minutes: 180
    steps:
    - uses: actions/checkout@v5
      with:
        persist-credentials: false
    - uses: actions/setup-python@v6
      with:
        python-version: '3.11'
    - name: Install zeromatrix
      run: |
        python3 -m venv --clear "$RUNNER_TEMP/zeromatrix"
        "$RUNNER_TEMP/zeromatrix/bin/python" -m pip install .
    - name: Name the Python
      id: python
      run: |
        versions=$({ python3 -V; python3.9 -V 2>/dev/null || true; } | cut -d' ' -f2 | paste -sd-)
        echo "versions=$versions" >> "$GITHUB_OUTPUT"
    - name: Cache the environments
      uses: actions/cache@v5
      with:
        path: ~/.cache/zeromatrix
        key: zeromatrix-cpu-ipex2.1-${{ steps.python.outputs.versions }}-${{ hashFiles('matrix.yaml') }}
    - name: Run
      run: |
        "$RUNNER_TEMP/zeromatrix/bin/zeromatrix" run -j auto 'cpu-zero2(ipex2.1)'
    - name: Upload the results
      if: always()
      uses: actions/upload-artifact@v7
      with:
        name: results-cpu-ipex2.1
        path: results/runs
        overwrite: true
  cpu-ipex2_3:
    name: cpu-ipex2.3
    needs: plan
    if: contains(fromJSON(needs.plan.outputs.jobs), 'cpu-ipex2.3')
    runs-on:
    - ubuntu-latest
    timeout-minutes: 180
    steps:
    - uses: actions/checkout@v5
      with:
        persist-credentials: false
    - uses: actions/setup-python@v6
      with:
        python-version: '3.11'
    - name: Install zeromatrix
      run: |
        python3 -m venv --clear "$RUNNER_TEMP/zeromatrix"
        "$RUNNER_TEMP/zeromatrix/bin/python" -m pip install .
    - name: Name the Python
      id: python
      run: |
        versions=$({ python3 -V; python3.9 -V 2>/dev/null || true; } | cut -d' ' -f2 | paste -sd-)
        echo "versions=$versions" >> "$GITHUB_OUTPUT"
    - name: Cache the environments
      uses: actions/cache@v5
      with:
        path: ~/.cache/zeromatrix
        key: zeromatrix-cpu-ipex2.3-${{ steps.python.outputs.versions }}-${{ hashFiles('matrix.yaml') }}
    - name: Run
      run: |
        "$RUNNER_TEMP/zeromatrix/bin/zeromatrix" run -j auto 'cpu-zero2(ipex2.3)' 'cpu-zero3(ipex2.3)'
    - name: Upload the results
      if: always()
      uses: actions/upload-artifact@v7
      with:
        name: results-cpu-ipex2.3
        path: results/runs
        overwrite: true
  cpu-ipex2_5:
    name: cpu-ipex2.5
    needs: plan
    if: contains(fromJSON(needs.plan.outputs.jobs), 'cpu-ipex2.5')
    runs-on:
    - ubuntu-latest
    timeout-minutes: 180
    steps:
    - uses: actions/checkout@v5
      with:
        persist-credentials: false
    - uses: actions/setup-python@v6
      with:
        python-version: '3.11'
    - name: Install zeromatrix
      run: |
        python3 -m venv --clear "$RUNNER_TEMP/zeromatrix"
        "$RUNNER_TEMP/zeromatrix/bin/python" -m pip install .
    - name: Name the Python
      id: python
      run: |
        versions=$({ python3 -V; python3.9 -V 2>/dev/null || true; } | cut -d' ' -f2 | paste -sd-)
        echo "versions=$versions" >> "$GITHUB_OUTPUT"
    - name: Cache the environments
      uses: actions/cache@v5
      with:
        path: ~/.cache/zeromatrix
        key: zeromatrix-cpu-ipex2.5-${{ steps.python.outputs.versions }}-${{ hashFiles('matrix.yaml') }}
    - name: Run
      run: |
        "$RUNNER_TEMP/zeromatrix/bin/zeromatrix" run -j auto 'cpu-zero2(ipex2.5)' 'cpu-zero3(ipex2.5)'
    - name: Upload the results
      if: always()
      uses: actions/upload-artifact@v7
      with:
        name: results-cpu-ipex2.5
        path: results/runs
        overwrite: true
  cpu-ipex2_6:
    name: cpu-ipex2.6
    needs: plan
    if: contains(fromJSON(needs.plan.outputs.jobs), 'cpu-ipex2.6')
    runs-on:
    - ubuntu-latest
    timeout-minutes: 180
    steps:
    - uses: actions/checkout@v5
      with:
        persist-credentials: false
    - uses: actions/setup-python@v6
      with:
        python-version: '3.11'
    - name: Install zeromatrix
      run: |
        python3 -m venv --clear "$RUNNER_TEMP/zeromatrix"
        "$RUNNER_TEMP/zeromatrix/bin/python" -m pip install .
    - name: Name the Python
      id: python
      run: |
        versions=$({ python3 -V; python3.9 -V 2>/dev/null || true; } | cut -d' ' -f2 | paste -sd-)
        echo "versions=$versions" >> "$GITHUB_OUTPUT"
    - name: Cache the environments
      uses: actions/cache@v5
      with:
        path: ~/.cache/zeromatrix
        key: zeromatrix-cpu-ipex2.6-${{ steps.python.outputs.versions }}-${{ hashFiles('matrix.yaml') }}
    - name: Run
      run: |
        "$RUNNER_TEMP/zeromatrix/bin/zeromatrix" run -j auto 'cpu-zero2(ipex2.6)' 'cpu-zero3(ipex2.6)'
    - name: Upload the results
      if: always()
      uses: actions/upload-artifact@v7
      with:
        name: results-cpu-ipex2.6
        path: results/runs
        overwrite: true
  cpu-ipex2_7:
    name: cpu-ipex2.7
    needs: plan
    if: contains(fromJSON(needs.plan.outputs.jobs), 'cpu-ipex2.7')
    runs-on:
    - ubuntu-latest
    timeout-minutes: 180
    steps:
    - uses: actions/checkout@v5
      with:
        persist-credentials: false
    - uses: actions/setup-python@v6
      with:
        python-version: '3.11'
    - name: Install zeromatrix
      run: |
        python3 -m venv --clear "$RUNNER_TEMP/zeromatrix"
        "$RUNNER_TEMP/zeromatrix/bin/python" -m pip install .
    - name: Name the Python
      id: python
      run: |
        versions=$({ python3 -V; python3.9 -V 2>/dev/null || true; } | cut -d' ' -f2 | paste -sd-)
        echo "versions=$versions" >> "$GITHUB_OUTPUT"
    - name: Cache the environments
      uses: actions/cache@v5
      with:
        path: ~/.cache/zeromatrix
        key: zeromatrix-cpu-ipex2.7-${{ steps.python.outputs.versions }}-${{ hashFiles('matrix.yaml') }}
    - name: Run
      run: |
        "$RUNNER_TEMP/zeromatrix/bin/zeromatrix" run -j auto 'cpu-zero2(ipex2.7)' 'cpu-zero3(ipex2.7)'
    - name: Upload the results
      if: always()
      uses: actions/upload-artifact@v7
      with:
        name: results-cpu-ipex2.7
        path: results/runs
        overwrite: true
  merge:
    needs:
    - plan
    - cpu-torch2_13
    - cpu-torch2_16
    - cpu-ipex2_8
    - cpu-torch2_3
    - cpu-ipex2_1
    - cpu-ipex2_3
    - cpu-ipex2_5
    - cpu-ipex2_6
    - cpu-ipex2_7
    if: ${{ !cancelled() && needs.plan.result == 'success' && needs.plan.outputs.sessions != '' }}
    runs-on: ubuntu-latest
    env:
      SESSIONS: ${{ needs.plan.outputs.sessions }}
    outputs:
      page: ${{ steps.page.outcome }}
    steps:
    - uses: actions/checkout@v5
      with:
        persist-credentials: false
    - name: Install zeromatrix
      run: |
        python3 -m venv --clear "$RUNNER_TEMP/zeromatrix"
        "$RUNNER_TEMP/zeromatrix/bin/python" -m pip install .
    - uses: actions/download-artifact@v8
      with:
        pattern: results-*
        path: results/runs
        merge-multiple: true
    - uses: actions/cache/restore@v5
      with:
        path: ${{ runner.temp }}/history
        key: zeromatrix-history-${{ github.run_id }}-${{ github.run_attempt }}
        restore-keys: zeromatrix-history-
    - name: Merge
      run: |
        read -ra sessions <<< "$SESSIONS"
        "$RUNNER_TEMP/zeromatrix/bin/zeromatrix" report --history "$RUNNER_TEMP/history" "${sessions[@]}"
    - name: Check against the baseline
      if: ${{ !cancelled() }}
      run: |
        read -ra sessions <<< "$SESSIONS"
        "$RUNNER_TEMP/zeromatrix/bin/zeromatrix" check "${sessions[@]}"
    - name: Upload the matrix
      if: ${{ !cancelled() }}
      uses: actions/upload-artifact@v7
      with:
        name: matrix
        path: results
        overwrite: true
    - name: Add the runs to the history
      if: ${{ !cancelled() && (github.event_name == 'schedule' || (github.event_name == 'workflow_dispatch' && github.ref_name == github.event.repository.default_branch)) }}
      run: |
        mkdir -p "$RUNNER_TEMP/history" results/runs
        cp -r results/runs "$RUNNER_TEMP/history/"
    - if: ${{ !cancelled() && (github.event_name == 'schedule' || (github.event_name == 'workflow_dispatch' && github.ref_name == github.event.repository.default_branch)) }}
      uses: actions/cache/save@v5
      with:
        path: ${{ runner.temp }}/history
        key: zeromatrix-history-${{ github.run_id }}-${{ github.run_attempt }}
    - id: page
      if: ${{ !cancelled() && (github.event_name == 'schedule' || (github.event_name == 'workflow_dispatch' && github.ref_name == github.event.repository.default_branch)) }}
      uses: actions/upload-pages-artifact@v5
      with:
        path: results
  verdict:
    name: zeromatrix verdict
    needs:
    - plan
    - cpu-torch2_13
    - cpu-torch2_16
    - cpu-ipex2_8
    - cpu-torch2_3
    - cpu-ipex2_1
    - cpu-ipex2_3
    - cpu-ipex2_5
    - cpu-ipex2_6
    - cpu-ipex2_7
    - merge
    if: always()
    runs-on: ubuntu-latest
    steps:
    - name: Require every planned job
      env:
        NEEDS: ${{ toJSON(needs) }}
        NAMES: '{"cpu-torch2.13": "cpu-torch2_13", "cpu-torch2.16": "cpu-torch2_16", "cpu-ipex2.8": "cpu-ipex2_8", "cpu-torch2.3": "cpu-torch2_3", "cpu-ipex2.1": "cpu-ipex2_1", "cpu-ipex2.3": "cpu-ipex2_3", "cpu-ipex2.5": "cpu-ipex2_5", "cpu-ipex2.6": "cpu-ipex2_6", "cpu-ipex2.7": "cpu-ipex2_7"}'
      run: |
        python3 - <<'END'
        import json, os, sys
        needs, names = json.loads(os.environ["NEEDS"]), json.loads(os.environ["NAMES"])
        plan = needs["plan"].get("outputs") or {}
        planned = {"plan", "merge"} if plan.get("sessions") else {"plan"}
        planned |= {names.get(name, name) for name in json.loads(plan.get("jobs") or "[]")}
        planned |= {"upgrade-" + names.get(name, name) for name in json.loads(plan.get("upgrades") or "[]")}
        results = {job: needs.get(job, {}).get("result", "missing") for job in sorted({*needs, *planned})}
        bad = [job for job, result in results.items() if result != "success" and (job in planned or result != "skipped")]
        sys.exit("; ".join(job + ": " + results[job] for job in bad) or 0)
        END
  publish:
    needs: merge
    if: ${{ !cancelled() && (github.event_name == 'schedule' || (github.event_name == 'workflow_dispatch' && github.ref_name == github.event.repository.default_branch)) }}
    runs-on: ubuntu-latest
    permissions:
      pages: write
      id-token: write
      issues: write
    environment:
      name: github-pages
      url: ${{ steps.deploy.outputs.page_url }}
    steps:
    - name: Open or update the nightly issue
      if: github.event_name == 'schedule' && needs.merge.result != 'success'
      env:
        GH_TOKEN: ${{ github.token }}
        GH_REPO: ${{ github.repository }}
      run: |
        title="Nightly zeromatrix run failed"
        body="The nightly matrix failed: $GITHUB_SERVER_URL/$GITHUB_REPOSITORY/actions/runs/$GITHUB_RUN_ID"
        first="map(select(.title == \"$title\"))[0].number // empty"
        number=$(gh issue list --state open --search "in:title $title" --json number,title --jq "$first")
        if [ -n "$number" ]; then
          gh issue comment "$number" --body "$body"
        else
          gh issue create --title "$title" --body "$body"
        fi
    - name: Publish the page
      id: deploy
      if: ${{ !cancelled() && needs.merge.outputs.page == 'success' }}
      uses: actions/deploy-pages@v5
