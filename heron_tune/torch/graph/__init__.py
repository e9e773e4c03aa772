"""Find the products in an ATen graph, and state each with its epilogue as one of our problems.

Nothing here needs a GPU, or changes what a graph computes.
"""

from .finding import sites_in
from .sites import Site, Unfit

__all__ = ["Site", "Unfit", "sites_in"]
