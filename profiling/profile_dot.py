"""Profile cublas_dot and shared_dot."""

import argparse

from hessianfree.gpu import profiling

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--cuda", action="store_true", help="for ncu or nsys, instead of cProfile")
profiling.profile_dot(cprofile=not parser.parse_args().cuda)
