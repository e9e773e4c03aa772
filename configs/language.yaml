# The products of a language model that decodes. Its weights stream from memory, so the cache is cold.
out_name: out/language
max_trials: 256
time_budget: 120
cache: cold
in_dtype: bf16
cases:
  qkv: {op: gemm, args: [16, 2048, 3072], norm: rms}
  gate_and_up: {op: dual_gemm, args: [16, 2048, 8192], norm: rms}
  down: {op: gemm, args: [[1, 64], 8192, 2048], weight_dtype: int4, group_size: 128, epilogue: residual}
  block_scaled: {op: gemm, args: [16, 7168, 2048], in_dtype: fp8, scales: block}
  experts: {op: grouped_gemm, args: [64, 512, 2048, 1024]}  # experts, rows, K, N
