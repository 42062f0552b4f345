"""With this folder on PYTHONPATH, a program and those that it starts all run on the emulator."""

from hessianfree.cuda.driver import libraries
from tests import emulator

emulator.install()
libraries.find_nvcc = lambda: "nvcc"
