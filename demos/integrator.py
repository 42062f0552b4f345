"""Train a recurrent net to integrate its input."""

import argparse

from hessianfree import demos

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--gpu", action="store_true", help="train on the GPU")
parser.add_argument("--picture", default="results/integrator.png", help="the file to save")
args = parser.parse_args()
demos.integrator({"use_gpu": args.gpu}, plots=args.picture)
