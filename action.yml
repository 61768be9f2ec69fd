name: shardgate
description: Says whether training still computes the same thing after a pull request moves its dependencies.

inputs:
  command:
    description: The command that starts your training job. Without it and config, what [tool.shardgate] declares.
  config:
    description: A DeepSpeed or accelerate config, to check in place of a command.
  lock:
    description: The lock file. Without it, each uv.lock, pylock.toml, poetry.lock and requirements file.
  base:
    description: The commit to compare with.
    default: ${{ github.event.pull_request.base.sha || github.event.merge_group.base_sha || github.event.before }}
  arguments:
    description: More options for shardgate upgrade, separated by spaces.
  working-directory:
    description: Where the command runs and the lock file lies.
    default: .
  python-version:
    description: The Python to train on.
    default: "3.12"
  comment:
    description: Whether to keep one comment on the pull request. It needs the permission pull-requests write.
    default: "true"

outputs:
  status:
    description: The exit status. 0 no new fault, 1 a new fault, 2 bad input, 3 something could not be checked.
    value: ${{ steps.compare.outputs.status }}
  report:
    description: The folder that holds report.md and report.json.
    value: ${{ steps.compare.outputs.report }}

# Inputs reach the scripts only as variables, so that none of them can become shell code.
runs:
  using: composite
  steps:
    - name: Refuse to run beside secrets
      shell: bash
      run: |
        case "$GITHUB_EVENT_NAME" in pull_request_target | workflow_run)
          echo "::error::shardgate runs the pull request's code, and $GITHUB_EVENT_NAME would give that your secrets. Use pull_request."
          exit 2
        esac

    - id: python
      uses: actions/setup-python@v7
      with:
        python-version: ${{ inputs.python-version }}
        update-environment: false

    - uses: actions/cache@v5
      with:
        path: ${{ runner.temp }}/shardgate/downloads
        key: shardgate-${{ runner.os }}-${{ inputs.python-version }}-${{ hashFiles('**/*.lock', '**/pylock*.toml', '**/requirements*.txt') }}
        restore-keys: shardgate-${{ runner.os }}-${{ inputs.python-version }}-

    - id: install
      name: Install shardgate
      shell: bash
      working-directory: ${{ runner.temp }}
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
        UV_CACHE_DIR: ${{ runner.temp }}/shardgate/downloads
      run: |
        "$PYTHON" -m venv shardgate/env
        shardgate/env/bin/python -m pip install --quiet uv
        shardgate/env/bin/uv pip install --quiet --python shardgate/env --torch-backend cpu "$GITHUB_ACTION_PATH"

    - id: compare
      name: Compare the versions
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        ARGUMENTS: ${{ inputs.arguments }}
        BASE: ${{ inputs.base }}
        COMMAND: ${{ inputs.command }}
        CONFIG: ${{ inputs.config }}
        LOCK: ${{ inputs.lock }}
        UV_CACHE_DIR: ${{ runner.temp }}/shardgate/downloads
      run: |
        if ! git cat-file -e --end-of-options "$BASE^{commit}" 2> /dev/null; then
          git fetch --quiet --depth=1 --end-of-options origin "$BASE" && BASE=$(git rev-parse FETCH_HEAD)
        fi
        report=$(mktemp -d "$RUNNER_TEMP/report.XXXXXX")
        read -r -a more <<< "${ARGUMENTS//$'\n'/ }"
        status=0
        "$RUNNER_TEMP/shardgate/env/bin/shardgate" upgrade --base="$BASE" --github "${more[@]}" \
          --markdown="$report/report.md" --json="$report/report.json" \
          ${LOCK:+"--lock=$LOCK"} ${CONFIG:+"--config=$CONFIG"} ${COMMAND:+"--command=${COMMAND//$'\\\n'/ }"} || status=$?
        if [ ! -f "$report/report.md" ]; then
          printf '## shardgate: UNCHECKED\n\nIt stopped with status %s. The log says why.\n' "$status" > "$report/report.md"
        fi
        cat "$report/report.md" >> "$GITHUB_STEP_SUMMARY"
        printf 'status=%s\nreport=%s\n' "$status" "$report" >> "$GITHUB_OUTPUT"

    # The only step that is given the token. A fork's token cannot write, and its summary says the same.
    - name: Comment
      if: inputs.comment == 'true' && github.event.pull_request.head.repo.full_name == github.repository
      shell: bash
      env:
        GH_TOKEN: ${{ github.token }}
        NUMBER: ${{ github.event.pull_request.number }}
        REPORT: ${{ steps.compare.outputs.report }}
        MARK: <!-- shardgate ${{ github.job }} -->
      run: |
        { echo "$MARK"; head -c 60000 "$REPORT/report.md"; } > "$REPORT/comment.md"
        issues="repos/$GITHUB_REPOSITORY/issues"
        ours='.[] | select(.user.login == "github-actions[bot]" and (.body | startswith(env.MARK))) | .id'
        id=$(gh api --paginate "$issues/$NUMBER/comments" --jq "$ours" | tail -n 1) || true
        if [ -n "$id" ]; then place=(--method PATCH "$issues/comments/$id"); else place=("$issues/$NUMBER/comments"); fi
        gh api --silent "${place[@]}" --field "body=@$REPORT/comment.md" ||
          echo "::warning::The comment could not be written. Give the job the permission pull-requests: write."

    - name: Give the verdict
      shell: bash
      env:
        STATUS: ${{ steps.compare.outputs.status }}
      run: exit "$STATUS"
