name: Seatrial
description: Checks what the operator upgrades in a pull request do to the objects in the repository.
branding: {icon: anchor, color: blue}

inputs:
  base:
    description: The revision to compare with. The checkout needs its history, so use fetch-depth 0.
    default: ${{ github.event.pull_request.base.sha || github.event.merge_group.base_sha || github.event.before }}
  fail-on:
    description: >-
      The least grave finding that fails the step. One of error, unverified, warning, info and never.
      Use unverified where a bot merges by itself, so that what could not be checked waits for a person.
    default: error
  kube-version:
    description: The Kubernetes version of your clusters, such as 1.33.
    default: ""
  run-operator:
    description: Set it to true to also run both releases' operators and webhooks, from their images.
    default: "false"
  render:
    description: >-
      A command that prints the repository's manifests. It runs the pull request's code, so the Action then uses no
      token, writes no comment and saves no cache.
    default: ""
  comment:
    description: Set it to false for no comment on the pull request.
    default: "true"
  comment-key:
    description: Each key has a comment of its own. Set it where one pull request runs the Action more than once.
    default: check
  token:
    description: The token that writes the comment. Only that step gets it.
    default: ${{ github.token }}
  cache:
    description: Set it to false to keep neither the downloaded programs nor the charts between runs.
    default: "true"
  python:
    description: A Python that has Seatrial already. By default the Action installs its own version.
    default: ""

outputs:
  verdict:
    description: One of breaking, review and compatible.
    value: ${{ steps.check.outputs.verdict }}
  report:
    description: The path of the report as JSON.
    value: ${{ steps.check.outputs.report }}
  sarif:
    description: The path of the report as SARIF.
    value: ${{ steps.check.outputs.sarif }}

runs:
  using: composite
  steps:
    - name: Refuse an unsafe job
      shell: bash
      env:
        RENDER: ${{ inputs.render }}
        HEAD_SHA: ${{ github.event.pull_request.head.sha }}
      run: |
        refuse() { echo "::error title=Seatrial::$1"; exit 2; }
        if [ -n "$RENDER" ]; then
          case "$GITHUB_EVENT_NAME" in pull_request_target | workflow_run | issue_comment)
            refuse "render runs the pull request's code, and this event has your secrets. Use the event pull_request." ;;
          esac
          if git config --get-regexp '^http\..*extraheader$' > /dev/null; then
            refuse "render could read the token that the checkout stored. Set persist-credentials: false."
          fi
        fi
        if [ "$GITHUB_EVENT_NAME" = pull_request_target ] && ! git merge-base --is-ancestor "$HEAD_SHA" HEAD; then
          refuse "The checkout is not the pull request, so nothing would be checked. Set its ref to the pull request's head."
        fi

    # Python runs with -I, so that it imports nothing from the pull request's files.
    - name: Install Seatrial
      id: install
      shell: bash
      env:
        PYTHON: ${{ inputs.python }}
      run: |
        if [ -z "$PYTHON" ]; then
          PYTHON="$RUNNER_TEMP/seatrial/bin/python"
          python3 -I -m venv "$RUNNER_TEMP/seatrial"
          "$PYTHON" -I -m pip install --quiet "$GITHUB_ACTION_PATH"
        fi
        results="$(mktemp -d "$RUNNER_TEMP/seatrial-report.XXXXXX")"
        cache="${XDG_CACHE_HOME:-$HOME/.cache}/seatrial"
        printf 'python=%s\nresults=%s\ncache=%s\n' "$PYTHON" "$results" "$cache" >> "$GITHUB_OUTPUT"

    # The programs are large and change seldom, and the charts are small and change often, so each has its own cache.
    - name: Restore the programs
      id: programs
      if: inputs.cache == 'true'
      uses: actions/cache/restore@v4
      with:
        path: ${{ steps.install.outputs.cache }}/*/[0-9]*.*[0-9]
        key: seatrial-programs-${{ runner.os }}-${{ runner.arch }}-
        restore-keys: seatrial-programs-${{ runner.os }}-${{ runner.arch }}-
    - name: Restore the charts
      id: charts
      if: inputs.cache == 'true'
      uses: actions/cache/restore@v4
      with:
        path: ${{ steps.install.outputs.cache }}/charts
        key: seatrial-charts-
        restore-keys: seatrial-charts-

    # GitHub's machine is thrown away after the job. A self-hosted runner is for its owner to change.
    - name: Allow user namespaces
      if: inputs.run-operator == 'true' && runner.os == 'Linux' && runner.environment == 'github-hosted'
      shell: bash
      run: |
        if [ "$(cat /proc/sys/kernel/apparmor_restrict_unprivileged_userns 2> /dev/null)" = 1 ]; then
          sudo -n sysctl -w kernel.apparmor_restrict_unprivileged_userns=0 ||
            echo "::warning title=Seatrial::This runner refuses user namespaces, so the operator is unverified."
        fi

    - name: Check the change
      id: check
      shell: bash
      env:
        PYTHON: ${{ steps.install.outputs.python }}
        RESULTS: ${{ steps.install.outputs.results }}
        CACHE: ${{ steps.install.outputs.cache }}
        BASE: ${{ inputs.base }}
        FAIL_ON: ${{ inputs.fail-on }}
        KUBE_VERSION: ${{ inputs.kube-version }}
        RUN_OPERATOR: ${{ inputs.run-operator == 'true' && '--run-operator' || '' }}
        RENDER: ${{ inputs.render }}
      run: |
        if [ -n "$RENDER" ]; then
          unset GITHUB_TOKEN GH_TOKEN INPUT_TOKEN ACTIONS_RUNTIME_TOKEN ACTIONS_ID_TOKEN_REQUEST_TOKEN
        fi
        status=0
        "$PYTHON" -I -m seatrial check --changed-since="$BASE" --fail-on="$FAIL_ON" $RUN_OPERATOR \
          ${KUBE_VERSION:+"--kube-version=$KUBE_VERSION"} ${RENDER:+"--render=$RENDER"} --output=github \
          --write="markdown=$RESULTS/report.md" --write="sarif=$RESULTS/report.sarif" \
          --write="json=$RESULTS/report.json" || status=$?
        if [ -f "$RESULTS/report.json" ]; then
          cat "$RESULTS/report.md" >> "$GITHUB_STEP_SUMMARY"
          verdict="$("$PYTHON" -I -c 'import json, sys; print(json.load(sys.stdin)["verdict"])' < "$RESULTS/report.json")"
          printf 'verdict=%s\nreport=%s\nsarif=%s\n' "$verdict" "$RESULTS"/report.{json,sarif} >> "$GITHUB_OUTPUT"
        else
          echo "Seatrial could not run, so nothing was checked. The step's log has the cause." >> "$GITHUB_STEP_SUMMARY"
        fi
        # A cache is named after what it holds, so it is saved only when that has changed.
        shopt -s nullglob
        digest() { [ $# = 0 ] || printf '%s\n' "$@" | git hash-object --stdin; }
        echo "programs=$(digest "$CACHE"/*/[0-9]*.*[0-9]/*)" >> "$GITHUB_OUTPUT"
        echo "charts=$(digest "$CACHE"/charts/*)" >> "$GITHUB_OUTPUT"
        exit "$status"

    # The verdict does not depend on the comment. A fork's pull_request event has no token that may write one.
    - name: Comment on the pull request
      if: >-
        !cancelled() && steps.install.outputs.python != '' && github.event.pull_request.number
        && inputs.comment == 'true' && inputs.render == ''
      shell: bash
      env:
        GITHUB_TOKEN: ${{ inputs.token }}
        PYTHON: ${{ steps.install.outputs.python }}
        RESULTS: ${{ steps.install.outputs.results }}
        NUMBER: ${{ github.event.pull_request.number }}
        KEY: ${{ inputs.comment-key }}
      run: |
        "$PYTHON" -I -m seatrial comment "$RESULTS/report.md" --number="$NUMBER" --key="$KEY" ||
          echo "::warning title=Seatrial::The comment could not be written. The job's summary has the report."

    # The pull request's own code could have put any program into the cache.
    - name: Save the programs
      if: >-
        !cancelled() && inputs.cache == 'true' && inputs.render == '' && steps.check.outputs.programs != ''
        && !endsWith(steps.programs.outputs.cache-matched-key, steps.check.outputs.programs)
      uses: actions/cache/save@v4
      with:
        path: ${{ steps.install.outputs.cache }}/*/[0-9]*.*[0-9]
        key: seatrial-programs-${{ runner.os }}-${{ runner.arch }}-${{ steps.check.outputs.programs }}
    - name: Save the charts
      if: >-
        !cancelled() && inputs.cache == 'true' && inputs.render == '' && steps.check.outputs.charts != ''
        && !endsWith(steps.charts.outputs.cache-matched-key, steps.check.outputs.charts)
      uses: actions/cache/save@v4
      with:
        path: ${{ steps.install.outputs.cache }}/charts
        key: seatrial-charts-${{ steps.check.outputs.charts }}
