# Copy to .github/workflows/. It needs shardgate among the requirements in requirements-ci.txt.
name: shardgate

on:
  pull_request:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  list:
    runs-on: ubuntu-latest
    outputs:
      matrix: ${{ steps.cells.outputs.matrix }}
      until: ${{ steps.cells.outputs.until }}
    steps:
      - uses: actions/checkout@v7
        with: { persist-credentials: false }
      - uses: actions/setup-python@v7
        with: { python-version: "3.11", cache: pip, cache-dependency-path: requirements-ci.txt }
      - run: pip install -r requirements-ci.txt
      - id: cells
        # One moment for all jobs, so that a new release cannot shift the list.
        run: |
          moment=$(date -u +%Y-%m-%dT%H:%M:%SZ)
          matrix=$(shardgate matrix list --github --until "$moment")
          printf 'until=%s\nmatrix=%s\n' "$moment" "$matrix" >> "$GITHUB_OUTPUT"

  cell:
    needs: list
    name: ${{ matrix.cell }} on ${{ matrix.profile }}
    strategy:
      fail-fast: false
      matrix: ${{ fromJSON(needs.list.outputs.matrix) }}
    # A GPU profile runs on a runner of your own that has the profile as its label.
    runs-on: ${{ matrix.profile == 'cpu' && 'ubuntu-latest' || matrix.profile }}
    steps:
      - uses: actions/checkout@v7
        with: { persist-credentials: false }
      - uses: actions/setup-python@v7
        with:
          # The last is the one that shardgate runs on.
          python-version: |
            ${{ matrix.python }}
            3.11
          cache: pip
          cache-dependency-path: requirements-ci.txt
      - run: pip install -r requirements-ci.txt
      - name: Check the environment
        env:
          CELL: ${{ matrix.cell }}
          PROFILE: ${{ matrix.profile }}
          UNTIL: ${{ needs.list.outputs.until }}
        # A fault may have a waiver, so it is the gate that judges.
        run: shardgate matrix run --cell "$CELL" --profile "$PROFILE" --until "$UNTIL" || test $? = 1
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: evidence-cell-${{ strategy.job-index }}
          path: .shardgate/evidence
          include-hidden-files: true

  tests:
    strategy:
      fail-fast: false
      matrix:
        profile: [cpu] # those of your audit's jobs
    runs-on: ${{ matrix.profile == 'cpu' && 'ubuntu-latest' || matrix.profile }}
    steps:
      - uses: actions/checkout@v7
        with: { persist-credentials: false }
      - uses: actions/setup-python@v7
        with: { python-version: "3.11", cache: pip, cache-dependency-path: requirements-ci.txt }
      - run: pip install -r requirements-ci.txt
      - name: Run the tests and record them
        env:
          PROFILE: ${{ matrix.profile }}
        # What this job skips may run in another, so again the gate judges.
        run: shardgate audit --run --no-advise --profile "$PROFILE" || test $? != 2
      - uses: actions/upload-artifact@v7
        with:
          name: evidence-tests-${{ strategy.job-index }}
          path: .shardgate/evidence
          include-hidden-files: true

  gate:
    needs: [list, cell, tests]
    # GitHub takes a skipped job for a passed one.
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
        with: { fetch-depth: 0, persist-credentials: false } # The version check reads the tags.
      - uses: actions/setup-python@v7
        with: { python-version: "3.11", cache: pip, cache-dependency-path: requirements-ci.txt }
      - run: pip install -r requirements-ci.txt
      - uses: actions/download-artifact@v8
        with: { pattern: evidence-*, merge-multiple: true, path: .shardgate/evidence }
      - name: Judge
        env:
          UNTIL: ${{ needs.list.outputs.until }}
        run: shardgate gate --no-run --until "$UNTIL" --html report.html --markdown - >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with: { name: report, path: report.html }
