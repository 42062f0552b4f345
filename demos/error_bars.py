"""Fit a noisy curve with a gap, and draw the fit's 95% bands."""

import argparse

from hessianfree import demos

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--gpu", action="store_true", help="train on the GPU")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--picture", default="results/error_bars.png", help="the file to save")
args = parser.parse_args()
demos.error_bars(args.picture, args.gpu, args.seed)
