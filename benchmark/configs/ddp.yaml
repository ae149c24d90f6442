# An accelerate config: plain data parallel. Each rank holds everything, and gradients are averaged.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
mixed_precision: bf16
num_machines: 1
num_processes: 8
