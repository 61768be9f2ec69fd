"""``python -m shardgate_matrix`` is the ``shardgate`` command."""

import sys

from shardgate_matrix.cli import main

if __name__ == "__main__":
    sys.exit(main())
