"""The version is kept outside the package's root, so that a lower layer can import it."""

__version__ = "0.1.1"
