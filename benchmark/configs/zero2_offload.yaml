# An accelerate config: ZeRO stage 2, with the optimiser on the CPU.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
deepspeed_config:
  zero_stage: 2
  offload_optimizer_device: cpu
  offload_param_device: none
mixed_precision: bf16
num_machines: 1
num_processes: 8
