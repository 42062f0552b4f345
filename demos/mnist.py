"""Classify the MNIST digits."""

import argparse

from hessianfree import demos

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--gpu", action="store_true", help="train on the GPU")
parser.add_argument("--epochs", type=int, default=10)
args = parser.parse_args()
demos.mnist({"use_gpu": args.gpu}, {"max_epochs": args.epochs})
