# Weights, gradients and the optimizer's state are sharded over the processes, layer by layer.
#   accelerate launch --config_file manifests/accelerate/fsdp.yaml -m cipr.trainer RECIPE.yaml
# For SIGTERM to save a checkpoint, set TORCH_ELASTIC_SHUTDOWN_TIMEOUT to more seconds than a step takes.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
fsdp_config:
  fsdp_version: 2
  fsdp_reshard_after_forward: true
  fsdp_cpu_ram_efficient_loading: false
num_machines: 1
num_processes: 8
mixed_precision: "no"  # the recipe's `precision` decides
