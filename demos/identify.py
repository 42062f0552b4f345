"""Identify the measured Cascaded Tanks or the Silverbox in one call."""

import argparse

from hessianfree import demos

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("system", nargs="?", default="tanks", choices=["tanks", "silverbox"])
parser.add_argument("--gpu", action="store_true", help="simulate on the GPU")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--picture", default="results/identify.png", help="the file to save")
args = parser.parse_args()
demos.identify(args.system, args.picture, args.gpu, seed=args.seed)
