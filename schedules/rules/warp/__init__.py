"""Rules for wmma and mma, in which every warp loads, multiplies and stores: `s_tir` schedules."""
