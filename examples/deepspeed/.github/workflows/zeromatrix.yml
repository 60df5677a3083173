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
env:
  ZEROMATRIX_SWAP: '1'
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
        "$RUNNER_TEMP/zeromatrix/bin/python" -m pip install ./tools/zeromatrix
    - name: Choose the jobs
      id: plan
      env:
        FORK: ${{ !(github.event_name != 'pull_request' || github.event.pull_request.head.repo.full_name == github.repository) }}
      run: |
        options=()
        if [ "$GITHUB_EVENT_NAME" = pull_request ]; then options+=(--changed-since HEAD^); fi
        if [ "$FORK" = true ]; then options+=(--hosted-only); fi
        "$RUNNER_TEMP/zeromatrix/bin/zeromatrix" ci --github-output "${options[@]}"
  xpu-torch2_13:
    name: xpu-torch2.13
    needs: plan
    if: contains(fromJSON(needs.plan.outputs.jobs), 'xpu-torch2.13') && (github.event_name != 'pull_request' || github.event.pull_request.head.repo.full_name == github.repository)
    runs-on:
    - self-hosted
    - intel
    - xpu
    container:
      image: intel/deep-learning-essentials:2026.0.0-devel-ubuntu24.04
      options: --privileged --device /dev/dri:/dev/dri -v /dev/dri/by-path:/dev/dri/by-path --ipc=host --cap-add=ALL
    timeout-minutes: 180
    steps:
    - name: Set up
      run: |
        apt-get update
        apt-get install -y clinfo git libaio-dev python3-dev python3-venv
    - uses: actions/checkout@v5
      with:
        persist-credentials: false
    - name: Trust the checkout
      run: |
        if command -v git; then git config --global --add safe.directory "$GITHUB_WORKSPACE"; fi
    - name: Install zeromatrix
      run: |
        python3 -m venv --clear "$RUNNER_TEMP/zeromatrix"
        "$RUNNER_TEMP/zeromatrix/bin/python" -m pip install ./tools/zeromatrix
    - name: Name the Python
      id: python
      run: |
        versions=$({ python3 -V; python3.9 -V 2>/dev/null || true; } | cut -d' ' -f2 | paste -sd-)
        echo "versions=$versions" >> "$GITHUB_OUTPUT"
    - name: Cache the environments
      uses: actions/cache@v5
      with:
        path: ~/.cache/zeromatrix
        key: zeromatrix-xpu-torch2.13-${{ steps.python.outputs.versions }}-${{ hashFiles('matrix.yaml') }}
    - name: Run
      run: |
        "$RUNNER_TEMP/zeromatrix/bin/zeromatrix" run -j auto 'xpu-zero2(torch2.13)' 'xpu-zero3(torch2.13)' 'xpu-unit(torch2.13)'
    - name: Upload the results
      if: always()
      uses: actions/upload-artifact@v7
      with:
        name: results-xpu-torch2.13
        path: results/runs
        overwrite: true
  xpu-ipex2_3:
    name: xpu-ipex2.3
    needs: plan
    if: contains(fromJSON(needs.plan.outputs.jobs), 'xpu-ipex2.3') && (github.event_name != 'pull_request' || github.event.pull_request.head.repo.full_name == github.repository)
    runs-on:
    - self-hosted
    - intel
    - xpu
    container:
      image: intel/oneapi-basekit:2024.2.1-0-devel-ubuntu22.04
      options: --privileged --device /dev/dri:/dev/dri -v /dev/dri/by-path:/dev/dri/by-path --ipc=host --cap-add=ALL
    timeout-minutes: 180
    steps:
    - name: Set up
      run: |
        apt-get update
        apt-get install -y clinfo git libaio-dev python3-dev python3-venv
    - uses: actions/checkout@v5
      with:
        persist-credentials: false
    - name: Trust the checkout
      run: |
        if command -v git; then git config --global --add safe.directory "$GITHUB_WORKSPACE"; fi
    - name: Install zeromatrix
      run: |
        python3 -m venv --clear "$RUNNER_TEMP/zeromatrix"
        "$RUNNER_TEMP/zeromatrix/bin/python" -m pip install ./tools/zeromatrix
    - name: Name the Python
      id: python
      run: |
        versions=$({ python3 -V; python3.9 -V 2>/dev/null || true; } | cut -d' ' -f2 | paste -sd-)
        echo "versions=$versions" >> "$GITHUB_OUTPUT"
    - name: Cache the environments
      uses: actions/cache@v5
      with:
        path: ~/.cache/zeromatrix
        key: zeromatrix-xpu-ipex2.3-${{ steps.python.outputs.versions }}-${{ hashFiles('matrix.yaml') }}
    - name: Run
      run: |
        "$RUNNER_TEMP/zeromatrix/bin/zeromatrix" run -j auto 'xpu-zero2(ipex2.3)' 'xpu-zero3(ipex2.3)'
    - name: Upload the results
      if: always()
      uses: actions/upload-artifact@v7
      with:
        name: results-xpu-ipex2.3
        path: results/runs
        overwrite: true
  xpu-ipex2_1:
    name: xpu-ipex2.1
    needs: plan
    if: contains(fromJSON(needs.plan.outputs.jobs), 'xpu-ipex2.1') && (github.event_name != 'pull_request' || github.event.pull_request.head.repo.full_name == github.repository)
    runs-on:
    - self-hosted
    - intel
    - xpu
    container:
      image: intel/intel-extension-for-pytorch:2.1.20-xpu
      options: --privileged --device /dev/dri:/dev/dri -v /dev/dri/by-path:/dev/dri/by-path --ipc=host --cap-add=ALL
    timeout-minutes: 180
    steps:
    - name: Set up
      run: |
        apt-get update
        apt-get install -y clinfo git libaio-dev python3-dev python3-venv
    - uses: actions/checkout@v5
      with:
        persist-credentials: false
    - name: Trust the checkout
      run: |
        if command -v git; then git config --global --add safe.directory "$GITHUB_WORKSPACE"; fi
    - name: Install zeromatrix
      run: |
        python3 -m venv --clear "$RUNNER_TEMP/zeromatrix"
        "$RUNNER_TEMP/zeromatrix/bin/python" -m pip install ./tools/zeromatrix
    - name: Name the Python
      id: python
      run: |
        versions=$({ python3 -V; python3.9 -V 2>/dev/null || true; } | cut -d' ' -f2 | paste -sd-)
        echo "versions=$versions" >> "$GITHUB_OUTPUT"
    - name: Cache the environments
      uses: actions/cache@v5
      with:
        path: ~/.cache/zeromatrix
        key: zeromatrix-xpu-ipex2.1-${{ steps.python.outputs.versions }}-${{ hashFiles('matrix.yaml') }}
    - name: Run
      run: |
        "$RUNNER_TEMP/zeromatrix/bin/zeromatrix" run -j auto 'xpu-unit(ipex2.1)'
    - name: Upload the results
      if: always()
      uses: actions/upload-artifact@v7
      with:
        name: results-xpu-ipex2.1
        path: results/runs
        overwrite: true
  hpu-gaudi1_18:
    name: hpu-gaudi1.18
    needs: plan
    if: contains(fromJSON(needs.plan.outputs.jobs), 'hpu-gaudi1.18') && (github.event_name != 'pull_request' || github.event.pull_request.head.repo.full_name == github.repository)
    runs-on:
    - self-hosted
    - intel
    - gaudi2
    container:
      image: vault.habana.ai/gaudi-docker/1.18.0/ubuntu22.04/habanalabs/pytorch-installer-2.4.0:latest
      options: --shm-size 16g --runtime=habana -e HABANA_VISIBLE_DEVICES=all -e OMPI_MCA_btl_vader_single_copy_mechanism=none --cap-add=sys_nice
    timeout-minutes: 180
    steps:
    - name: Set up
      run: |
        apt-get update
        apt-get install -y python3-venv
    - uses: actions/checkout@v5
      with:
        persist-credentials: false
    - name: Trust the checkout
      run: |
        if command -v git; then git config --global --add safe.directory "$GITHUB_WORKSPACE"; fi
    - name: Install zeromatrix
      run: |
        python3 -m venv --clear "$RUNNER_TEMP/zeromatrix"
        "$RUNNER_TEMP/zeromatrix/bin/python" -m pip install ./tools/zeromatrix
    - name: Name the Python
      id: python
      run: |
        versions=$({ python3 -V; python3.9 -V 2>/dev/null || true; } | cut -d' ' -f2 | paste -sd-)
        echo "versions=$versions" >> "$GITHUB_OUTPUT"
    - name: Cache the environments
      uses: actions/cache@v5
      with:
        path: ~/.cache/zeromatrix
        key: zeromatrix-hpu-gaudi1.18-${{ steps.python.outputs.versions }}-${{ hashFiles('matrix.yaml') }}
    - name: Run
      run: |
        "$RUNNER_TEMP/zeromatrix/bin/zeromatrix" run -j auto 'hpu-unit(gaudi1.18)'
    - name: Upload the results
      if: always()
      uses: actions/upload-artifact@v7
      with:
        name: results-hpu-gaudi1.18
        path: results/runs
        overwrite: true
  rocm-torch2_10:
    name: rocm-torch2.10
    needs: plan
    if: contains(fromJSON(needs.plan.outputs.jobs), 'rocm-torch2.10') && (github.event_name != 'pull_request' || github.event.pull_request.head.repo.full_name == github.repository)
    runs-on:
    - self-hosted
    - amd
    - rocm
    timeout-minutes: 300
    steps:
    - uses: actions/checkout@v5
      with:
        persist-credentials: false
    - name: Install zeromatrix
      run: |
        python3 -m venv --clear "$RUNNER_TEMP/zeromatrix"
        "$RUNNER_TEMP/zeromatrix/bin/python" -m pip install ./tools/zeromatrix
    - name: Run
      run: |
        "$RUNNER_TEMP/zeromatrix/bin/zeromatrix" run -j auto 'rocm-unit(torch2.10)' 'rocm-ops(torch2.10)'
    - name: Upload the results
      if: always()
      uses: actions/upload-artifact@v7
      with:
        name: results-rocm-torch2.10
        path: results/runs
        overwrite: true
  merge:
    needs:
    - plan
    - xpu-torch2_13
    - xpu-ipex2_3
    - xpu-ipex2_1
    - hpu-gaudi1_18
    - rocm-torch2_10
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
        "$RUNNER_TEMP/zeromatrix/bin/python" -m pip install ./tools/zeromatrix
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
    - xpu-torch2_13
    - xpu-ipex2_3
    - xpu-ipex2_1
    - hpu-gaudi1_18
    - rocm-torch2_10
    - merge
    if: always()
    runs-on: ubuntu-latest
    steps:
    - name: Require every planned job
      env:
        NEEDS: ${{ toJSON(needs) }}
        NAMES: '{"xpu-torch2.13": "xpu-torch2_13", "xpu-ipex2.3": "xpu-ipex2_3", "xpu-ipex2.1": "xpu-ipex2_1", "hpu-gaudi1.18": "hpu-gaudi1_18", "rocm-torch2.10": "rocm-torch2_10"}'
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
