# Every process holds the whole model.
#   accelerate launch --config_file manifests/accelerate/ddp.yaml -m cipr.trainer RECIPE.yaml
# For SIGTERM to save a checkpoint, set TORCH_ELASTIC_SHUTDOWN_TIMEOUT to more seconds than a step takes.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 8
mixed_precision: "no"  # the recipe's `precision` decides
