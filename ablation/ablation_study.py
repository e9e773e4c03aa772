"""`heron-tune ablate`, from a checkout: python ablation/ablation_study.py -c gemm.json --stage A.shared"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from heron_tune.cli import main

if __name__ == "__main__":
    sys.exit(main(["ablate", *sys.argv[1:]]))
