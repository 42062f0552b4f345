"""Profile a feed-forward net's curvature product."""

import argparse

from hessianfree.gpu import profiling

parser = argparse.ArgumentParser(description=__doc__, argument_default=argparse.SUPPRESS)
parser.add_argument(
    "--cuda", action="store_true", default=False, help="for ncu or nsys, instead of cProfile"
)
parser.add_argument("--width", type=int)
parser.add_argument("--batch", type=int)
options = vars(parser.parse_args())
profiling.profile_calc_G(cprofile=not options.pop("cuda"), **options)
