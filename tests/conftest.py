from twinfuzz_jax import kernels

kernels.use_all_cores()
