"""`python -m ocd.main --config=...` is `ocd train --config=...`."""

import sys

from ocd.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
