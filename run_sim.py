"""The same as `fedapp simulate`."""

import sys

from fedapp.cli import command

if __name__ == "__main__":
    sys.exit(command(["simulate", *sys.argv[1:]]))
