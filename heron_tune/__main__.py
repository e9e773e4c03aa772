import sys

from heron_tune.cli import main

sys.exit(main())
