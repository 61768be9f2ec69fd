# Copy to .github/workflows/, and put the repository and commit of your copy of shardgate in place of OWNER and REF.
name: training

on:
  pull_request:
    paths: ["**.lock", "**/pylock*.toml", "**/pyproject.toml", "**/setup.*", "**.txt", "**.whl"]

permissions:
  contents: read

jobs:
  shardgate:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
        with: { fetch-depth: 2, persist-credentials: false }
      - uses: OWNER/shardgate@REF
        with:
          command: torchrun --nproc-per-node 8 train.py

  # The only job that may write. Add no step that checks out or runs the pull request's code.
  comment:
    needs: shardgate
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    permissions:
      pull-requests: write
    steps:
      - uses: OWNER/shardgate/comment@REF
