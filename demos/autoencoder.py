"""Train a deep autoencoder, and save its learning curve and reconstructions."""

import argparse

from hessianfree import demos

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", choices=["digits", "mnist"], default="digits")
parser.add_argument("--gpu", action="store_true", help="train on the GPU")
parser.add_argument("--seconds", type=float, help="how long to train (default 10)")
parser.add_argument("--precision", choices=["auto", "full", "tf32", "bf16"], default="auto")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--picture", default="results/autoencoder.png", help="the file to save")
args = parser.parse_args()
demos.autoencoder(args.data, args.gpu, args.seconds, args.precision, args.seed, args.picture)
