"""The same as `fedapp simulate`."""

import sys

from fedapp.cli import main

if __name__ == "__main__":
    sys.exit(main(["simulate", *sys.argv[1:]]))
