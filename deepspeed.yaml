# An accelerate config: ZeRO stage 2 in bf16, on one machine with eight GPUs.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
deepspeed_config:
  zero_stage: 2
  offload_optimizer_device: none
  offload_param_device: none
  zero3_init_flag: false
mixed_precision: bf16
num_machines: 1
num_processes: 8
machine_rank: 0
rdzv_backend: static
same_network: true
main_training_function: main
use_cpu: false
debug: false
downcast_bf16: "no"
tpu_use_cluster: false
tpu_use_sudo: false
