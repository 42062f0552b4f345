"""Worked examples. The scripts in ``demos/`` call these functions."""

from hessianfree.demos.autoencoders import autoencoder
from hessianfree.demos.classifiers import connections, crossentropy, mnist, xor

__all__ = ["autoencoder", "connections", "crossentropy", "mnist", "xor"]
