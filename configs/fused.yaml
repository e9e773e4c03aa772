# Types, layouts and fused epilogues. A case's own keys override those above it.
out_name: out/fused
max_trials: 256
cases:
  mlp_up: {op: gemm, args: [2048, 1024, 4096], epilogue: [bias, gelu]}
  mlp_down: {op: gemm, args: [2048, 4096, 1024], epilogue: [bias, residual]}
  weight_gradient: {op: gemm, args: [1024, 2048, 4096], in_dtype: bf16, layout: TN}
  quantised: {op: gemm, args: [2048, 4096, 4096], in_dtype: fp8, out_dtype: bf16}
