"""Print and plot where the GPU overtakes the CPU, for recurrent nets."""

import argparse

from hessianfree.gpu import profiling

parser = argparse.ArgumentParser(description=__doc__, argument_default=argparse.SUPPRESS)
parser.add_argument(
    "--picture", default="results/threshold_rnn_calc_G.png", help="the file to save"
)
parser.add_argument("--widths", type=int, nargs="+")
parser.add_argument("--batches", type=int, nargs="+")
parser.add_argument("--steps", type=int)
options = vars(parser.parse_args())
profiling.threshold_rnn_calc_G(plots=options.pop("picture"), **options)
