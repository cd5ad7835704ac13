# The part of a `ray up` config that all clouds share. infra/cluster.py adds a cloud's own, and fills in ${names}.
cluster_name: ${name}
auth_mode: token
max_workers: ${max_nodes}
upscaling_speed: 64 # a run needs all its nodes at once
idle_timeout_minutes: 5
head_node_type: head

auth:
  ssh_user: ubuntu
  ssh_private_key: ${private_key}

docker:
  image: ${image}
  container_name: pnpscale
  run_options:
    - --env PNPSCALE_STORAGE=${storage}
    - --ulimit nofile=65536:65536
    - --ulimit memlock=-1
  worker_run_options: ${devices} # for EFA or RDMA

# The image has everything. Ray's defaults would install a nightly build.
setup_commands: []
head_setup_commands: []
worker_setup_commands: []

# The dashboard takes jobs, so it is reached only through an SSH tunnel.
head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --dashboard-host=127.0.0.1 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
