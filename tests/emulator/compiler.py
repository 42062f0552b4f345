"""Stands in for `pycuda.compiler`: builds CUDA text with the host's C++ compiler."""

import ctypes
import hashlib
import os
import pickle
import re
import struct
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from tests.emulator.driver import CompileError
from tests.emulator.machine import KERNEL, DriverError, Node, machine

HEADER = Path(__file__).with_name("cuda_on_host.hpp")
ENTRY = re.compile(
    r'(?m)^(CLUSTER_)?(?:\w*KERNEL|extern "C" __global__ void __launch_bounds__\(\d+\)) (\w+)'
)
FLAGS = [
    *("-std=c++17", "-O1", "-shared", "-fPIC", "-fno-strict-aliasing", "-fno-gnu-unique"),
    "-Wl,-Bsymbolic",  # a kernel may share its name with a function of the C library
    "-fcf-protection=none",  # a shadow stack would not follow the fibres
]


def _key(text):
    return hashlib.sha256((HEADER.read_text() + text + str(FLAGS)).encode()).hexdigest()[:24]


@cache
def _header():
    """The header, compiled ahead, since reading it takes longer than building a small kernel."""
    name = f"host-{_key('')}.hpp.gch"
    return _built(name, HEADER.read_text(), "-c", "-x", "c++-header").with_suffix("")


def _built(name, text, *options):
    """The path of what g++ makes of a text. It is kept for later runs."""
    path = Path(__file__).parent / "__pycache__" / name
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            Path(scratch, "kernel.cu").write_text(text)
            command = ["g++", *FLAGS, *options, "kernel.cu", "-o", name]
            result = subprocess.run(command, cwd=scratch, text=True, capture_output=True)
            if result.returncode:
                raise CompileError("g++ failed", command, result.stdout, result.stderr)
            os.replace(Path(scratch, name), path)
    return path


def compile(source, nvcc, options, no_extern_c, arch, cache_dir):
    assert arch == "sm_{}{}".format(*machine.capability) and cache_dir is False
    if refusal := _refusal(arch):
        raise CompileError("nvcc compilation failed", [nvcc], "", f"nvcc fatal   : {refusal}\n")
    blocks = {name: "CLUSTER" if clustered else 1 for clustered, name in ENTRY.findall(source)}
    text = source + "\n" + "".join(f"EXPORT({name}, {count})\n" for name, count in blocks.items())
    path = _built(f"kernels-{_key(text)}.so", text, "-x", "c++", "-include", _header())
    clustered = {name for name, count in blocks.items() if count != 1}
    return pickle.dumps(Cubin(path, clustered))


def _refusal(architecture):
    if machine.toolkit >= (13, 0) and machine.capability < (7, 5):
        return f"Unsupported gpu architecture '{architecture}'"
    if machine.toolkit < (12, 8) and machine.capability >= (10, 0):
        return f"Value '{architecture}' is not defined for option 'gpu-architecture'"


class Cubin:
    """Once loaded, it is its own module."""

    def __init__(self, path, clustered):
        self.toolkit, self._path, self._clustered = machine.toolkit, path, clustered

    def load(self):
        self._library = ctypes.CDLL(str(self._path))
        return self

    def get_function(self, name):
        return Function(self._library, name, 8 if name in self._clustered else None)


class Function:
    def __init__(self, library, name, cluster):
        self.cluster, self.most_shared_bytes = cluster, 48 * 1024
        self.name = name
        self._launch = library[f"launch_{name}"]
        self._launch.restype = ctypes.c_bool
        describe = library[f"format_{name}"]
        describe.restype = ctypes.c_char_p
        self._format = describe().decode()

    def prepare(self, argument_format):
        argument_format = "".join(argument_format)
        assert argument_format == self._format, f"the parameters of {self.name} do not match"
        return self

    def prepared_async_call(self, grid, block, stream, *arguments):
        if not (0 < grid[0] < 2**31 and 0 < grid[1] < 2**16 and 0 < block[0] * block[1] <= 1024):
            raise DriverError(f"{self.name} was launched with grid {grid} and block {block}")
        if self.cluster and self.cluster > machine.largest_cluster:
            raise DriverError("cuLaunchKernel failed: cluster misconfiguration")
        machine.counts["launches"] += 1
        machine.counts["cluster launches"] += bool(self.cluster)
        packed = struct.pack(self._format, *arguments)
        shape = (ctypes.c_uint * 4)(*grid, *block[:2])
        if machine.computes:
            stream.enqueue(Node(KERNEL, lambda: self.launch(packed, shape)))

    def launch(self, packed, shape):
        finished = self._launch(packed, shape, machine.reversed)
        assert finished, f"threads of {self.name} wait at a barrier that others never reach"
