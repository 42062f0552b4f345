"""Learn XOR."""

import argparse

from hessianfree import demos

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--sgd", action="store_true", help="use gradient descent, for comparison")
demos.xor(use_hf=not parser.parse_args().sgd)
