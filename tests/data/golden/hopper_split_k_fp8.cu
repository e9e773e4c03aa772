extern "C" __global__ void __launch_bounds__(160) dense_kernel(const __grid_constant__ CUtensorMap A_map, const __grid_constant__ CUtensorMap B_map, nv_bfloat16* __restrict__ dense_ptr, float* __restrict__ scale_a_ptr, float* __restrict__ scale_b_ptr) {
  extern __shared__ __align__(1024) uchar shared_ptr[];
  int warp = warp_index();
  int lane = (((int)threadIdx.x) & 31);
  int cluster = (((int)blockIdx.x) >> 1);
  int rank = (((int)blockIdx.x) & 1);
  if (warp >= 4) {
    if (warp == 4) {
      if (lane < 1) {
        prefetch_tensormap(((unsigned long long)(&(B_map))));
        prefetch_tensormap(((unsigned long long)(&(A_map))));
      }
      if (lane < 1) {
        mbarrier_init((&(shared_ptr[24576])), 1);
        mbarrier_arrive_expect_tx((&(shared_ptr[24576])), (((9 - rank) >> 1) * 512));
      }
      if (lane < 2) {
        mbarrier_init((&(shared_ptr[((lane * 8) + 24584)])), 1);
        mbarrier_init((&(shared_ptr[((lane * 8) + 24600)])), 4);
      }
      fence_mbarrier_init();
    }
    bar_arrive<160>();
    cluster_arrive();
    if (warp == 4) {
      if (elect_one()) {
        int tile = cluster;
        int j0 = (tile * 64);
        #pragma unroll 1
        for (int step = 0; step < 16; ++step) {
          int slot = pipeline_slot<2>(step);
          if (step >= 2) {
            mbarrier_wait((&(shared_ptr[((slot * 8) + 24600)])), (phase_parity<2>(step) ^ 1));
          }
          mbarrier_arrive_expect_tx((&(shared_ptr[((slot * 8) + 24584)])), 10240);
          tma_load<0, 0, 2>((&(shared_ptr[((slot * 2048) + 16384)])), ((unsigned long long)(&(A_map))), (&(shared_ptr[((slot * 8) + 24584)])), 0, (((rank * 16) + step) * 128), 0);
          tma_load<0, 0, 2>((&(shared_ptr[(slot * 8192)])), ((unsigned long long)(&(B_map))), (&(shared_ptr[((slot * 8) + 24584)])), 0, (((rank * 16) + step) * 128), j0);
        }
      }
    }
  } else {
    bar_sync<160>();
    cluster_arrive();
    int A_descriptor = matrix_descriptor<16>((&(shared_ptr[16384])));
    int B_descriptor = matrix_descriptor<16>((&(shared_ptr[0])));
    int tile_1 = cluster;
    int j0_1 = (tile_1 * 64);
    alignas(64) float accumulator_ptr[8];
    #pragma unroll
    for (int entry = 0; entry < 8; ++entry) {
      accumulator_ptr[entry] = 0x0p+0f;
    }
    #pragma unroll 1
    for (int step_1 = 0; step_1 < 16; ++step_1) {
      int slot_1 = pipeline_slot<2>(step_1);
      mbarrier_wait((&(shared_ptr[((slot_1 * 8) + 24584)])), phase_parity<2>(step_1));
      alignas(64) float unpromoted_ptr[8];
      wgmma_fence();
      #pragma unroll
      for (int k = 0; k < 4; ++k) {
        wgmma<16, 0, 0>((&(unpromoted_ptr[0])), ((B_descriptor + (slot_1 * 512)) + (((((k * 32) >> 7) * 8192) + ((k * 32) & 127)) >> 4)), ((A_descriptor + (slot_1 * 128)) + (((((k * 32) >> 7) * 2048) + ((k * 32) & 127)) >> 4)), (k > 0));
      }
      wgmma_commit();
      wgmma_wait<0>();
      fence_operands<8>((&(unpromoted_ptr[0])));
      if (0 == 0) {
        int slot_2 = pipeline_slot<2>(step_1);
        if (lane < 1) {
          mbarrier_arrive((&(shared_ptr[((slot_2 * 8) + 24600)])));
        }
      }
      #pragma unroll
      for (int entry_1 = 0; entry_1 < 8; ++entry_1) {
        accumulator_ptr[entry_1] = (accumulator_ptr[entry_1] + unpromoted_ptr[entry_1]);
      }
    }
    cluster_wait();
    #pragma unroll
    for (int fragment = 0; fragment < 2; ++fragment) {
      int owner = (((warp * 2) + fragment) & 1);
      if (owner == rank) {
        store_partials((&(shared_ptr[((((warp * 1024) + (rank * 512)) + (lane * 16)) + 20480)])), (&(accumulator_ptr[(fragment * 4)])));
      } else {
        st_async_partials((&(shared_ptr[((((warp * 1024) + (rank * 512)) + (lane * 16)) + 20480)])), (&(accumulator_ptr[(fragment * 4)])), (&(shared_ptr[24576])), owner);
      }
    }
    mbarrier_wait_cluster((&(shared_ptr[24576])));
    int first_owned = (rank & 1);
    int owned = first_owned;
    alignas(64) float total_ptr[4];
    #pragma unroll
    for (int entry_2 = 0; entry_2 < 4; ++entry_2) {
      total_ptr[entry_2] = 0x0p+0f;
    }
    #pragma unroll
    for (int peer = 0; peer < 2; ++peer) {
      add_partials((&(total_ptr[0])), (&(shared_ptr[((peer * 512) + (((((owned >> 1) * 1024) + (warp * 1024)) + (lane * 16)) + 20480))])));
    }
    #pragma unroll
    for (int part = 0; part < 4; ++part) {
      int i = (((owned & 1) * 8) + ((((part >> 2) * 8) + ((lane & 3) * 2)) + (part & 1)));
      int j = (j0_1 + (((((warp >> 2) + (owned >> 1)) * 64) + ((warp & 3) * 16)) + ((((part >> 1) & 1) * 8) + (lane >> 2))));
      alignas(64) float values_ptr[1];
      values_ptr[0] = (total_ptr[part] * (scale_a_ptr[0] * scale_b_ptr[0]));
      dense_ptr[((i * 4096) + j)] = ((nv_bfloat16)values_ptr[0]);
    }
  }
}
