"""Print and plot where the GPU overtakes the CPU, for feed-forward nets."""

import argparse

from hessianfree.gpu import profiling

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--picture", default="results/threshold_calc_G.png", help="the file to save")
profiling.threshold_calc_G(plots=parser.parse_args().picture)
