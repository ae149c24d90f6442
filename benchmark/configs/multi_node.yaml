# An accelerate config: ZeRO stage 3 on two machines of eight GPUs. multi_node.slurm starts it on each.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
deepspeed_config:
  zero_stage: 3
  offload_optimizer_device: none
  offload_param_device: none
  deepspeed_multinode_launcher: standard
mixed_precision: bf16
num_machines: 2
num_processes: 16
rdzv_backend: static
same_network: true
