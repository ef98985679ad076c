import sys

from fedapp.cli import command

sys.exit(command())
