"""Worked examples. Run one with ``python -m hessianfree.demos NAME [ARG | KEY=ARG]...``."""

from hessianfree.demos.autoencoders import autoencoder
from hessianfree.demos.classifiers import connections, crossentropy, mnist, xor
from hessianfree.demos.closed_loop import controller
from hessianfree.demos.convolutions import convolution
from hessianfree.demos.dynamics import plant
from hessianfree.demos.formulas import formula
from hessianfree.demos.gaps import lstm
from hessianfree.demos.identification import tanks
from hessianfree.demos.mixed_scale import denoise, segment
from hessianfree.demos.parallel import processes
from hessianfree.demos.physics import poisson
from hessianfree.demos.profiles import profile
from hessianfree.demos.sequences import adding, integrator
from hessianfree.demos.shock import burgers
from hessianfree.demos.state_space import identify
from hessianfree.demos.uncertainty import error_bars

__all__ = [
    "adding",
    "autoencoder",
    "burgers",
    "connections",
    "controller",
    "convolution",
    "crossentropy",
    "denoise",
    "error_bars",
    "formula",
    "identify",
    "integrator",
    "lstm",
    "mnist",
    "plant",
    "poisson",
    "processes",
    "profile",
    "segment",
    "tanks",
    "xor",
]
