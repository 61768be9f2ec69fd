# Copy to .github/workflows/, and put the repository and commit of your copy of shardgate in place of OWNER and REF.
name: training

on:
  pull_request:
    paths: ["**.lock", "**/pylock*.toml", "**/requirements*.txt"]

permissions:
  contents: read
  pull-requests: write # Only for the comment.

jobs:
  shardgate:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
        with: { fetch-depth: 2, persist-credentials: false }
      - uses: OWNER/shardgate@REF
        with:
          command: torchrun --nproc-per-node 8 train.py
