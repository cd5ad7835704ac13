provider:
  type: gcp
  project_id: ${project}
  region: ${region}
  availability_zone: ${zone}
  cache_stopped_nodes: false # a stopped node's disk is still billed

# Each command gets a new SSH session, so the later ones are in the docker group.
initialization_commands:
  - sudo cloud-init status --wait || true
  - command -v docker || { sudo apt-get update && sudo apt-get install --yes docker.io; }
  - sudo usermod --append --groups docker ubuntu
  # A repeated `up` runs these again, and restarting Docker would end the head's container.
  - >-
    sudo docker ps --quiet | grep --quiet .
    || { sudo nvidia-ctk runtime configure --runtime=docker && sudo systemctl restart docker; }
  - case ${registry} in *.pkg.dev | gcr.io | *.gcr.io) gcloud auth configure-docker --quiet ${registry};; esac

available_node_types:
  head:
    resources: { CPU: 0 } # keeps training off it
    max_workers: 0
    node_config: &node
      machineType: n2-standard-4
      serviceAccounts:
        - email: ${name}-head@${project}.iam.gserviceaccount.com
          scopes: [https://www.googleapis.com/auth/cloud-platform]
      metadata:
        items:
          - { key: ssh-keys, value: "ubuntu:${public_key}" }
          - { key: block-project-ssh-keys, value: "true" }
          - { key: enable-oslogin, value: "false" } # which would ignore the key
      networkInterfaces:
        - subnetwork: projects/${project}/regions/${region}/subnetworks/${name}
          accessConfigs: [{ name: External NAT, type: ONE_TO_ONE_NAT }]
      disks:
        - &disk
          boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams: &contents
            diskSizeGb: 200
            diskType: zones/${zone}/diskTypes/pd-balanced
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
      networkInterfaces: ${interfaces}
      disks:
        - <<: *disk
          initializeParams: { <<: *contents, diskType: "zones/${zone}/diskTypes/${disk}" }
      scheduling: { provisioningModel: SPOT, instanceTerminationAction: DELETE, onHostMaintenance: TERMINATE }
