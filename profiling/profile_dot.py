"""Profile cublas_dot and shared_dot."""

import argparse

from hessianfree.gpu import profiling

parser = argparse.ArgumentParser(description=__doc__, argument_default=argparse.SUPPRESS)
parser.add_argument(
    "--cuda", action="store_true", default=False, help="for ncu or nsys, instead of cProfile"
)
parser.add_argument("--size", type=int)
options = vars(parser.parse_args())
profiling.profile_dot(cprofile=not options.pop("cuda"), **options)
