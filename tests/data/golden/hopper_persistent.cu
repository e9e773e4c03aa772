extern "C" __global__ void __launch_bounds__(384, 1) dense_kernel(const __grid_constant__ CUtensorMap A_map, const __grid_constant__ CUtensorMap B_map, half* __restrict__ bias_ptr, const __grid_constant__ CUtensorMap dense_map) {
  extern __shared__ __align__(1024) uchar shared_ptr[];
  int warp = warp_index();
  int lane = (((int)threadIdx.x) & 31);
  int cluster = (((int)blockIdx.x) >> 1);
  int rank = (((int)blockIdx.x) & 1);
  if (warp >= 8) {
    if (warp == 8) {
      if (lane < 1) {
        prefetch_tensormap(((unsigned long long)(&(A_map))));
        prefetch_tensormap(((unsigned long long)(&(B_map))));
        prefetch_tensormap(((unsigned long long)(&(dense_map))));
      }
      if (lane < 4) {
        mbarrier_init((&(shared_ptr[((lane * 8) + 229376)])), 1);
        mbarrier_init((&(shared_ptr[((lane * 8) + 229408)])), 16);
      }
      fence_mbarrier_init();
    }
    bar_arrive<384>();
    cluster_arrive();
    setmaxnreg_dec<40>();
    if (warp == 8) {
      if (elect_one()) {
        #pragma unroll 1
        for (int turn = 0; turn < 4; ++turn) {
          int work = turn;
          int tile = ((work * 64) + cluster);
          int i0 = (((tile >> 4) * 256) + ((rank & 1) * 128));
          int j0 = ((tile & 15) * 256);
          int steps_before = (work * 16);
          #pragma unroll 1
          for (int step = 0; step < 16; ++step) {
            int slot = pipeline_slot<4>((steps_before + step));
            if ((steps_before + step) >= 4) {
              mbarrier_wait((&(shared_ptr[((slot * 8) + 229408)])), (phase_parity<4>((steps_before + step)) ^ 1));
            }
            mbarrier_arrive_expect_tx((&(shared_ptr[((slot * 8) + 229376)])), 49152);
            if ((steps_before + step) < 1) {
              tma_load<0, 0, 2>((&(shared_ptr[(slot * 16384)])), ((unsigned long long)(&(A_map))), (&(shared_ptr[((slot * 8) + 229376)])), 0, ((((rank >> 1) * 16) + step) * 64), i0);
              #pragma unroll
              for (int share = 0; share < 2; ++share) {
                tma_load<0, 0, 2>((&(shared_ptr[((share * 16384) + ((slot * 32768) + 65536))])), ((unsigned long long)(&(B_map))), (&(shared_ptr[((slot * 8) + 229376)])), 0, ((((rank >> 1) * 16) + step) * 64), (j0 + (share * 128)));
              }
              cluster_wait();
            } else {
              tma_load<0, 0, 2>((&(shared_ptr[(slot * 16384)])), ((unsigned long long)(&(A_map))), (&(shared_ptr[((slot * 8) + 229376)])), 0, ((((rank >> 1) * 16) + step) * 64), i0);
              tma_load<1, 0, 2>((&(shared_ptr[(((slot * 32768) + ((rank & 1) * 16384)) + 65536)])), ((unsigned long long)(&(B_map))), (&(shared_ptr[((slot * 8) + 229376)])), (3 << (rank - (rank & 1))), ((((rank >> 1) * 16) + step) * 64), (j0 + ((rank & 1) * 128)));
            }
          }
        }
        #pragma unroll 1
        for (int extra = 0; extra < 4; ++extra) {
          int slot_1 = pipeline_slot<4>((64 + extra));
          if ((64 + extra) >= 4) {
            mbarrier_wait((&(shared_ptr[((slot_1 * 8) + 229408)])), (phase_parity<4>((64 + extra)) ^ 1));
          }
        }
      }
    }
  } else {
    bar_sync<384>();
    cluster_arrive();
    cluster_wait();
    setmaxnreg_inc<232>();
    int A_descriptor = matrix_descriptor<16>((&(shared_ptr[(((warp & 7) >> 2) * 8192)])));
    int B_descriptor = matrix_descriptor<16>((&(shared_ptr[65536])));
    alignas(64) int staged_ptr[1];
    staged_ptr[0] = 0;
    #pragma unroll 1
    for (int turn_1 = 0; turn_1 < 4; ++turn_1) {
      int work_1 = turn_1;
      int tile_1 = ((work_1 * 64) + cluster);
      int i0_1 = (((tile_1 >> 4) * 256) + ((rank & 1) * 128));
      int j0_1 = ((tile_1 & 15) * 256);
      int steps_before_1 = (work_1 * 16);
      alignas(64) int bias_words_ptr[32];
      #pragma unroll
      for (int column = 0; column < 32; ++column) {
        preload<4>((&(bias_words_ptr[column])), (&(bias_ptr[((column * 8) + (((lane & 3) * 2) + j0_1))])));
      }
      alignas(64) float accumulator_ptr[128];
      #pragma unroll 1
      for (int step_1 = 0; step_1 < 16; ++step_1) {
        int slot_2 = pipeline_slot<4>((steps_before_1 + step_1));
        mbarrier_wait((&(shared_ptr[((slot_2 * 8) + 229376)])), phase_parity<4>((steps_before_1 + step_1)));
        wgmma_fence();
        #pragma unroll
        for (int k = 0; k < 4; ++k) {
          wgmma<256, 0, 0>((&(accumulator_ptr[0])), ((A_descriptor + (slot_2 * 1024)) + ((((((k * 16) * 2) >> 7) * 16384) + (((k * 16) * 2) & 127)) >> 4)), ((B_descriptor + (slot_2 * 2048)) + ((((((k * 16) * 2) >> 7) * 32768) + (((k * 16) * 2) & 127)) >> 4)), (((k * 16) > 0) || (step_1 > 0)));
        }
        wgmma_commit();
        wgmma_wait<1>();
        if (step_1 > 0) {
          int slot_3 = pipeline_slot<4>(((steps_before_1 + step_1) - 1));
          if (lane < 2) {
            mbarrier_arrive_cluster((&(shared_ptr[((slot_3 * 8) + 229408)])), (((rank >> 1) * 2) + lane));
          }
        }
      }
      wgmma_wait<0>();
      fence_operands<128>((&(accumulator_ptr[0])));
      int slot_4 = pipeline_slot<4>(((steps_before_1 + 16) - 1));
      if (lane < 2) {
        mbarrier_arrive_cluster((&(shared_ptr[((slot_4 * 8) + 229408)])), (((rank >> 1) * 2) + lane));
      }
      #pragma unroll
      for (int subtile = 0; subtile < 4; ++subtile) {
        alignas(64) float values_ptr[32];
        #pragma unroll
        for (int entry = 0; entry < 32; ++entry) {
          alignas(64) half bias_elements_ptr[2];
          unpack<4>((&(bias_elements_ptr[0])), (&(bias_words_ptr[((subtile * 8) + (entry >> 2))])));
          values_ptr[entry] = (((accumulator_ptr[((subtile * 32) + entry)] + ((float)bias_elements_ptr[(entry & 1)])) < 0x0p+0f) ? 0x0p+0f : (accumulator_ptr[((subtile * 32) + entry)] + ((float)bias_elements_ptr[(entry & 1)])));
        }
        int staging_slot = ((warp * 2) + (staged_ptr[0] & 1));
        staged_ptr[0] = (staged_ptr[0] + 1);
        if (lane < 1) {
          tma_store_wait<1>();
        }
        syncwarp();
        #pragma unroll
        for (int square = 0; square < 4; ++square) {
          stmatrix<0>((&(shared_ptr[((((staging_slot * 2048) + ((lane & 15) * 128)) + ((((square * 2) + (lane >> 4)) ^ (lane & 7)) * 16)) + 196608)])), (&(values_ptr[(square * 8)])));
        }
        fence_proxy_async();
        syncwarp();
        if (lane < 1) {
          tma_store((&(shared_ptr[((staging_slot * 2048) + 196608)])), ((unsigned long long)(&(dense_map))), (j0_1 + (((subtile * 8) & 31) * 8)), (i0_1 + (((((warp & 7) >> 2) + ((subtile * 8) >> 5)) * 64) + (((warp & 7) & 3) * 16))));
        }
      }
    }
    tma_store_wait<0>();
  }
}
