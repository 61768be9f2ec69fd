name: shardgate
description: Says whether training still computes the same thing after a pull request moves its dependencies.

inputs:
  command:
    description: The command that starts your training job. Without it and config, what [tool.shardgate] declares.
  config:
    description: A DeepSpeed or accelerate config, to check in place of a command.
  compare:
    description: What to compare. With "code", shardgate diff runs the command before and after the whole change.
    default: dependencies
  lock:
    description: The lock file. Without it, each uv.lock, pylock.toml, poetry.lock, requirements file and pyproject.toml.
  base:
    description: The commit to compare with. Without it, the one that the pull request or the push builds on.
  arguments:
    description: More options for shardgate upgrade, separated by spaces.
  working-directory:
    description: Where the command runs and the lock file lies.
    default: .
  python-version:
    description: The Python to train on.
    default: "3.12"
  comment:
    description: Whether to upload the report, for the action in comment/ to post from another job.
    default: "true"

outputs:
  status:
    description: The exit status. 0 nothing new, 1 a change or a new fault, 2 bad input, 3 something was not checked.
    value: ${{ steps.compare.outputs.status }}
  report:
    description: The folder that holds report.md and report.json.
    value: ${{ steps.start.outputs.report }}

# Whatever is in this job, the pull request's code can reach. So it holds no token that can write.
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

    # Written first, so that a job that breaks off still has a report.
    - id: start
      name: Start the report
      shell: bash
      env:
        IDENTITY: ${{ toJSON(matrix) }} ${{ toJSON(inputs) }} ${{ strategy.job-index }}
      run: |
        report=$(mktemp -d "$RUNNER_TEMP/report.XXXXXX")
        printf '## shardgate: UNCHECKED\n\nIt stopped before it had a verdict. The log says why.\n' > "$report/report.md"
        name=$(printf '%s %s' "$GITHUB_JOB" "$IDENTITY" | git hash-object --stdin)
        printf 'report=%s\nname=%s\n' "$report" "$name" >> "$GITHUB_OUTPUT"

    - id: python
      uses: actions/setup-python@v7
      with:
        python-version: ${{ inputs.python-version }}
        update-environment: false

    - uses: actions/cache@v5
      with:
        path: ${{ runner.temp }}/shardgate/downloads
        key: shardgate-${{ runner.os }}-${{ inputs.python-version }}-${{ hashFiles('**/*.lock', '**/pylock*.toml', '**/requirements*.txt', '**/pyproject.toml') }}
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

    # Even a step that is not given the token can read it from the runner's memory.
    - id: permissions
      name: Refuse to run beside a token that can comment
      shell: bash
      working-directory: ${{ runner.temp }}
      run: |
        shardgate/env/bin/python -I - << 'END'
        import os, pathlib, sys, yaml

        name = os.environ["GITHUB_WORKFLOW_REF"].partition("@")[0].split("/", 2)[2]
        file = pathlib.Path(os.environ["GITHUB_WORKSPACE"], name)
        workflow = yaml.safe_load(file.read_bytes()) if file.is_file() else {}
        # A reusable workflow's job is not in the caller's file.
        job = workflow.get("jobs", {}).get(os.environ["GITHUB_JOB"], {"permissions": {}})
        granted = job.get("permissions", workflow.get("permissions", {}))
        levels = [granted.get("pull-requests"), granted.get("issues")] if isinstance(granted, dict) else [granted]
        if {"write", "write-all"}.intersection(levels):
            print(f"::error file={name}::This job runs the pull request's code, so it must not be able to comment.",
                  "Give it only contents: read, and comment from a second job, as in shardgate's",
                  "examples/github/dependencies.yml.")
            sys.exit(2)
        END

    - id: base
      name: Find the commit to compare with
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        BASE: ${{ inputs.base }}
        EARLIER: ${{ github.event.merge_group.base_sha || github.event.before }}
        PULL_HEAD: ${{ github.event.pull_request.head.sha }}
      run: |
        # The event's base.sha stays behind when the target branch moves, and the merge commit does not.
        if [ -z "$BASE" ] && [ -n "$PULL_HEAD" ]; then
          read -r -a parents <<< "$(git cat-file commit HEAD | sed -n '1,/^$/s/^parent //p' | tr '\n' ' ')"
          if [ "${#parents[@]}" = 2 ] && [ "$(git rev-parse HEAD)" != "$PULL_HEAD" ]; then
            BASE=${parents[0]}
          elif ! BASE=$(git merge-base HEAD "origin/$GITHUB_BASE_REF"); then
            echo "::error::Check out the pull request's merge commit, as is the default, or set fetch-depth: 0."
            exit 2
          fi
        fi
        BASE=${BASE:-$EARLIER}
        if ! commit=$(git rev-parse --quiet --verify --end-of-options "$BASE^{commit}"); then
          git fetch --quiet --depth=1 --end-of-options origin "$BASE"
          commit=$(git rev-parse FETCH_HEAD)
        fi
        echo "commit=$commit" >> "$GITHUB_OUTPUT"

    - id: compare
      name: Compare the versions
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        ARGUMENTS: ${{ inputs.arguments }}
        BASE: ${{ steps.base.outputs.commit }}
        COMMAND: ${{ inputs.command }}
        COMPARE: ${{ inputs.compare }}
        CONFIG: ${{ inputs.config }}
        LOCK: ${{ inputs.lock }}
        REPORT: ${{ steps.start.outputs.report }}
        UV_CACHE_DIR: ${{ runner.temp }}/shardgate/downloads
      run: |
        read -r -a more <<< "${ARGUMENTS//$'\n'/ }"
        if [ "$COMPARE" = code ]; then how=(diff); else how=(upgrade --github); fi
        status=0
        "$RUNNER_TEMP/shardgate/env/bin/shardgate" "${how[@]}" --base="$BASE" "${more[@]}" \
          --markdown="$REPORT/report.md" --json="$REPORT/report.json" \
          ${LOCK:+"--lock=$LOCK"} ${CONFIG:+"--config=$CONFIG"} ${COMMAND:+"--command=${COMMAND//$'\\\n'/ }"} || status=$?
        echo "status=$status" >> "$GITHUB_OUTPUT"

    # Also after a time-out, since the verdict is written before the search for its cause.
    - if: always() && steps.start.outputs.report
      name: Write the summary
      shell: bash
      env:
        MATRIX: ${{ toJSON(matrix) }}
        NAME: ${{ steps.start.outputs.name }}
        REPORT: ${{ steps.start.outputs.report }}
      run: |
        cat "$REPORT/report.md" >> "$GITHUB_STEP_SUMMARY"
        read -r -a job <<< "$(printf '%s %s' "$GITHUB_JOB" "${MATRIX#null}" | tr -d '`"{}\n')"
        { printf "Job \`%s\`\n\n" "${job[*]}"; cat "$REPORT/report.md"; } > "$REPORT/$NAME.md"

    - if: always() && steps.start.outputs.report && inputs.comment == 'true' && github.event.pull_request
      uses: actions/upload-artifact@v7
      with:
        name: shardgate-report-${{ steps.start.outputs.name }}
        path: ${{ steps.start.outputs.report }}/${{ steps.start.outputs.name }}.md
        overwrite: true

    - name: Give the verdict
      shell: bash
      env:
        STATUS: ${{ steps.compare.outputs.status }}
      run: exit "$STATUS"
