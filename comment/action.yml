name: shardgate comment
description: Keeps one comment on the pull request, with the reports of this run's shardgate jobs. It needs a job of its own.

# This job holds a token that can write, so it must run nothing of the pull request: no checkout, cache or install.
runs:
  using: composite
  steps:
    - name: Refuse to share a job with the check
      shell: bash
      run: |
        if [ -e "$RUNNER_TEMP/shardgate" ]; then
          echo "::error::The pull request's code has run in this job. Write the comment in a job of its own."
          exit 2
        fi

    # A fork's token cannot write, and its job summary says the same.
    - if: github.event.pull_request.head.repo.full_name == github.repository
      uses: actions/download-artifact@v8
      with:
        pattern: shardgate-report-*
        merge-multiple: true
        path: ${{ runner.temp }}/shardgate-reports

    - if: github.event.pull_request.head.repo.full_name == github.repository
      name: Comment
      shell: bash
      working-directory: ${{ runner.temp }}
      env:
        GH_TOKEN: ${{ github.token }}
        NUMBER: ${{ github.event.pull_request.number }}
        COMMIT: ${{ github.event.pull_request.head.sha }}
      run: |
        # One comment for each workflow file.
        export MARK="<!-- shardgate ${GITHUB_WORKFLOW_REF%%@*} -->"
        env -u GH_TOKEN python3 -I "$GITHUB_ACTION_PATH/compose.py" shardgate-reports "$MARK" "$COMMIT" > comment.md
        issues="repos/$GITHUB_REPOSITORY/issues"
        ours='.[] | select(.user.login == "github-actions[bot]" and (.body | startswith(env.MARK))) | .id'
        id=$(gh api --paginate "$issues/$NUMBER/comments" --jq "$ours" | tail -n 1)
        if [ -n "$id" ]; then place=(--method PATCH "$issues/comments/$id"); else place=("$issues/$NUMBER/comments"); fi
        gh api --silent "${place[@]}" --field body=@comment.md ||
          echo "::warning::The comment could not be written. Give this job the permission pull-requests: write."
