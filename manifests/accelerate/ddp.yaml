# Every process holds the whole model.
#   accelerate launch --config_file manifests/accelerate/ddp.yaml -m cipr.trainer RECIPE.yaml
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 8
mixed_precision: "no"  # the recipe's `precision` decides
