"""Runs the demo that the command line names."""

import sys

from hessianfree import demos
from hessianfree.support.commands import run_named

run_named("hessianfree.demos", {name: getattr(demos, name) for name in demos.__all__}, sys.argv[1:])
