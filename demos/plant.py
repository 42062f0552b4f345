"""Train a controller through a simulated pendulum."""

import argparse

from hessianfree import demos

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--picture", default="results/plant.png", help="the file to save")
args = parser.parse_args()
demos.plant(args.picture)
