"""Which points to try next. Nothing here knows how they are built, timed or stored."""

from .ground import Ground
from .portfolio import METHODS, Portfolio

__all__ = ["METHODS", "Ground", "Portfolio"]
