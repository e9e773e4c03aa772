extern "C" __global__ void __launch_bounds__(160) dense_kernel(const __grid_constant__ CUtensorMap A_map, const __grid_constant__ CUtensorMap B_map, const __grid_constant__ CUtensorMap B_scales_map, nv_bfloat16* __restrict__ dense_ptr, int rows) {
  extern __shared__ __align__(1024) uchar shared_ptr[];
  int warp = warp_index();
  int lane = (((int)threadIdx.x) & 31);
  int cluster = ((int)blockIdx.x);
  if (warp >= 4) {
    if (warp == 4) {
      if (lane < 1) {
        prefetch_tensormap(((unsigned long long)(&(B_map))));
        prefetch_tensormap(((unsigned long long)(&(B_scales_map))));
        prefetch_tensormap(((unsigned long long)(&(A_map))));
      }
      if (lane < 4) {
        mbarrier_init((&(shared_ptr[((lane * 8) + 33280)])), 1);
        mbarrier_init((&(shared_ptr[((lane * 8) + 33312)])), 4);
      }
      fence_mbarrier_init();
    }
    bar_arrive<160>();
    if (warp == 4) {
      if (elect_one()) {
        int tile = cluster;
        int i0 = max(min(0, (rows - 16)), 0);
        int j0 = (tile * 64);
        #pragma unroll 1
        for (int step = 0; step < 32; ++step) {
          int slot = pipeline_slot<4>(step);
          if (step >= 4) {
            mbarrier_wait((&(shared_ptr[((slot * 8) + 33312)])), (phase_parity<4>(step) ^ 1));
          }
          mbarrier_arrive_expect_tx((&(shared_ptr[((slot * 8) + 33280)])), ((min(rows, 16) * 256) + 4224));
          #pragma unroll
          for (int panel = 0; panel < 2; ++panel) {
            tma_load<0, 0, 2>((&(shared_ptr[((panel * 2048) + (slot * 4096))])), ((unsigned long long)(&(A_map))), (&(shared_ptr[((slot * 8) + 33280)])), 0, ((step * 128) + (panel * 64)), i0);
          }
          tma_load<0, 0, 3>((&(shared_ptr[((slot * 4096) + 16384)])), ((unsigned long long)(&(B_map))), (&(shared_ptr[((slot * 8) + 33280)])), 0, 0, ((step * 128) >> 6), (j0 >> 4));
          tma_load<0, 0, 3>((&(shared_ptr[((slot * 128) + 32768)])), ((unsigned long long)(&(B_scales_map))), (&(shared_ptr[((slot * 8) + 33280)])), 0, 0, ((step * 128) >> 7), (j0 >> 4));
        }
      }
    }
  } else {
    bar_sync<160>();
    int A_descriptor = matrix_descriptor<16>((&(shared_ptr[0])));
    int tile_1 = cluster;
    int i0_1 = max(min(0, (rows - 16)), 0);
    int j0_1 = (tile_1 * 64);
    alignas(64) float accumulator_ptr[8];
    alignas(64) int B_words_ptr[4];
    alignas(64) int B_scale_words_ptr[1];
    alignas(64) int fragments_ptr[32];
    #pragma unroll 1
    for (int step_1 = 0; step_1 < 32; ++step_1) {
      int slot_1 = pipeline_slot<4>(step_1);
      mbarrier_wait((&(shared_ptr[((slot_1 * 8) + 33280)])), phase_parity<4>(step_1));
      load_words<4>((&(B_words_ptr[0])), (&(shared_ptr[((((slot_1 * 4096) + ((warp & 3) * 1024)) + (lane * 16)) + 16384)])));
      load_words<1>((&(B_scale_words_ptr[0])), (&(shared_ptr[((((slot_1 * 128) + ((warp & 3) * 32)) + ((lane >> 2) * 4)) + 32768)])));
      #pragma unroll
      for (int part = 0; part < 2; ++part) {
        #pragma unroll
        for (int k = 0; k < 4; ++k) {
          dequantize<4, 0, 0, 1>((&(fragments_ptr[(((part * 4) + k) * 4)])), (&(B_words_ptr[k])), (&(B_scale_words_ptr[0])));
        }
        fence_operands<16>((&(fragments_ptr[(part * 16)])));
        if ((part + 1) < 2) {
          load_words<4>((&(B_words_ptr[0])), (&(shared_ptr[((part * 512) + ((((slot_1 * 4096) + ((warp & 3) * 1024)) + (lane * 16)) + 16896))])));
          load_words<1>((&(B_scale_words_ptr[0])), (&(shared_ptr[((((part + 1) >> 1) * 32) + ((((slot_1 * 128) + ((warp & 3) * 32)) + ((lane >> 2) * 4)) + 32768))])));
        }
        wgmma_fence();
        #pragma unroll
        for (int k_1 = 0; k_1 < 4; ++k_1) {
          wgmma<16, 0, 0>((&(accumulator_ptr[0])), (&(fragments_ptr[(((part * 4) + k_1) * 4)])), ((A_descriptor + (slot_1 * 256)) + (((((((part * 64) + (k_1 * 16)) * 2) >> 7) * 2048) + ((((part * 64) + (k_1 * 16)) * 2) & 127)) >> 4)), ((((part * 64) + (k_1 * 16)) > 0) || (step_1 > 0)));
        }
        wgmma_commit();
        wgmma_wait<1>();
        if ((part < 1) && (step_1 > 0)) {
          int slot_2 = pipeline_slot<4>((step_1 - 1));
          if (lane < 1) {
            mbarrier_arrive((&(shared_ptr[((slot_2 * 8) + 33312)])));
          }
        }
      }
    }
    wgmma_wait<0>();
    fence_operands<8>((&(accumulator_ptr[0])));
    int slot_3 = pipeline_slot<4>(31);
    if (lane < 1) {
      mbarrier_arrive((&(shared_ptr[((slot_3 * 8) + 33312)])));
    }
    #pragma unroll
    for (int fragment = 0; fragment < 2; ++fragment) {
      #pragma unroll
      for (int part_1 = 0; part_1 < 2; ++part_1) {
        int i = (i0_1 + (((fragment & 1) * 8) + ((((part_1 >> 2) * 8) + ((lane & 3) * 2)) + (part_1 & 1))));
        int j = (j0_1 + ((((((warp & 3) >> 2) + (fragment >> 1)) * 64) + (((warp & 3) & 3) * 16)) + (((lane >> 2) * 2) + ((part_1 >> 1) & 1))));
        if (i < rows) {
          alignas(64) float values_ptr[2];
          #pragma unroll
          for (int entry = 0; entry < 2; ++entry) {
            values_ptr[entry] = accumulator_ptr[(((fragment * 4) + (entry * 2)) + part_1)];
          }
          store_pair<2, 1>((&(dense_ptr[((i * 4096) + j)])), (&(values_ptr[0])));
        }
      }
    }
  }
}
