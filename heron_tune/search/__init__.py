"""Which points to try next. Nothing here knows how they are built, timed or stored."""

from .portfolio import METHODS, Portfolio

__all__ = ["METHODS", "Portfolio"]
