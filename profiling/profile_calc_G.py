"""Profile a feed-forward net's curvature product."""

import argparse

from hessianfree.gpu import profiling

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--cuda", action="store_true", help="for ncu or nsys, instead of cProfile")
profiling.profile_calc_G(cprofile=not parser.parse_args().cuda)
