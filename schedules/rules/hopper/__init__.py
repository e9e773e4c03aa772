"""Rules for Hopper: a producer thread streams tiles in with TMA, and warpgroups run wgmma on them.

wgmma covers 64 rows of one operand and any multiple of 8 rows of the other. Inside a kernel these
are called X and Y: A and B, or B and A when the operands are swapped. Ragged edges need no code in
the main loop, because TMA reads zeros outside a tensor and drops writes outside it.
"""
