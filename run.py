"""Heron's entry point: `python run.py FLAGS` is `heron-tune tune FLAGS`."""

import sys

from heron_tune.cli import main

sys.exit(main(["tune", *sys.argv[1:]]))
