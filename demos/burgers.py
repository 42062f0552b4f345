"""Solve Burgers' equation with a physics-informed net in PyTorch."""

import argparse

from hessianfree import demos

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=100, help="of the optimizer")
parser.add_argument("--points", type=int, default=4000, help="inside the domain")
parser.add_argument("--width", type=int, default=14, help="of the four hidden layers")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--gpu", action="store_true", help="train on the GPU")
parser.add_argument("--picture", default="results/burgers.png", help="the file to save")
args = parser.parse_args()
demos.burgers(args.steps, args.picture, args.gpu, args.seed, args.points, args.width)
