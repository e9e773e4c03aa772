"""What can be built: tasks, stage rules, their spaces, and the lowering to CUDA source."""
