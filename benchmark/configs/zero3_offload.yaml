# An accelerate config: ZeRO stage 3, with the optimiser and the trained weights on the CPU.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
deepspeed_config:
  zero_stage: 3
  offload_optimizer_device: cpu
  offload_param_device: cpu
mixed_precision: bf16
num_machines: 1
num_processes: 8
