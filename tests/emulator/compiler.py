"""Stands in for `pycuda.compiler`: builds CUDA text with the host's C++ compiler."""

import ctypes
import hashlib
import os
import re
import struct
import subprocess
import tempfile
from pathlib import Path

from tests.emulator.machine import DriverError, machine

HEADER = Path(__file__).with_name("cuda_on_host.hpp")
FLAGS = [
    *("-std=c++17", "-O1", "-shared", "-fPIC", "-fno-strict-aliasing", "-fno-gnu-unique"),
    "-Wl,-Bsymbolic",  # a kernel may share its name with a function of the C library
    "-fcf-protection=none",  # a shadow stack would not follow the fibres
]


class SourceModule:
    def __init__(self, source, nvcc, options, no_extern_c):
        machine.refuse_in_capture("loading a module")
        exports = "".join(f"EXPORT({name})\n" for name in re.findall(r"(?m)^KERNEL (\w+)", source))
        text = f"{HEADER.read_text()}\n{source}\n{exports}"
        key = hashlib.sha256((text + str(FLAGS)).encode()).hexdigest()[:24]
        folder = Path(__file__).parent / "__pycache__"
        folder.mkdir(exist_ok=True)
        path = folder / f"kernels-{key}.so"
        if not path.exists():
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                draft = Path(scratch, path.name)
                command = ["g++", *FLAGS, "-x", "c++", "-", "-o", draft]
                subprocess.run(command, input=text, text=True, check=True)
                os.replace(draft, path)
        self._library = ctypes.CDLL(str(path))

    def get_function(self, name):
        return Function(self._library, name)


class Function:
    def __init__(self, library, name):
        self._name = name
        self._launch = library[f"launch_{name}"]
        self._launch.restype = ctypes.c_bool
        describe = library[f"format_{name}"]
        describe.restype = ctypes.c_char_p
        self._format = describe().decode()

    def prepare(self, argument_format):
        assert argument_format == self._format, f"the parameters of {self._name} do not match"
        return self

    def prepared_async_call(self, grid, block, stream, *arguments):
        if not (0 < grid[0] < 2**31 and 0 < grid[1] < 2**16 and 0 < block[0] * block[1] <= 1024):
            raise DriverError(f"{self._name} was launched with grid {grid} and block {block}")
        machine.counts["launches"] += 1
        packed = struct.pack(self._format, *arguments)
        shape = (ctypes.c_uint * 4)(*grid, *block[:2])

        def run():
            finished = self._launch(packed, shape, machine.reversed)
            assert finished, f"threads of {self._name} wait at a barrier that others never reach"

        stream.enqueue(run)
