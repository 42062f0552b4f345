"""Train a recurrent net on the addition task, which needs a long memory."""

import argparse

from hessianfree import demos

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--gpu", action="store_true", help="train on the GPU")
parser.add_argument("--steps", type=int, default=50)
parser.add_argument("--seconds", type=float, default=300, help="when to give up")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--picture", default="results/adding.png", help="the file to save")
args = parser.parse_args()
demos.adding(args.steps, args.picture, args.gpu, args.seconds, args.seed)
