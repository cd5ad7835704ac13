provider:
  type: gcp
  project_id: ${project}
  region: ${region}
  availability_zone: ${zone}
  cache_stopped_nodes: false # a stopped node's disk is still billed

auth:
  ssh_user: ubuntu

# Each command gets a new SSH session, so the later ones are in the docker group.
initialization_commands:
  - sudo cloud-init status --wait || true
  - command -v docker || { sudo apt-get update && sudo apt-get install --yes docker.io; }
  - sudo usermod --append --groups docker ubuntu
  - sudo nvidia-ctk runtime configure --runtime=docker && sudo systemctl restart docker
  - case ${registry} in *.pkg.dev) gcloud auth configure-docker --quiet ${registry};; esac

available_node_types:
  head:
    resources: { CPU: 0 } # keeps training off it
    max_workers: 0
    node_config: &node
      machineType: n2-standard-4
      serviceAccounts:
        - email: ${name}-head@${project}.iam.gserviceaccount.com
          scopes: [https://www.googleapis.com/auth/cloud-platform]
      networkInterfaces:
        - subnetwork: projects/${project}/regions/${region}/subnetworks/${name}
          accessConfigs: [{ name: External NAT, type: ONE_TO_ONE_NAT }]
      disks:
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 200
            sourceImage: ${disk_image}
  gpu:
    resources: { GPU: "${gpus}" }
    min_workers: 0
    max_workers: ${max_nodes}
    node_config:
      <<: *node
      machineType: ${machine}
      serviceAccounts:
        - email: ${name}-worker@${project}.iam.gserviceaccount.com
          scopes: [https://www.googleapis.com/auth/cloud-platform]
      scheduling: { provisioningModel: SPOT, instanceTerminationAction: DELETE, onHostMaintenance: TERMINATE }
