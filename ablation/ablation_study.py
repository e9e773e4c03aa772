"""`heron-tune ablate`, from a checkout: python ablation/ablation_study.py -c gemm.json --stage A.shared"""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[1])
    from heron_tune.cli import main

    sys.exit(main(["ablate", *sys.argv[1:]]))
