provider:
  type: aws
  region: ${region}
  cache_stopped_nodes: false # a stopped node's disk is still billed

auth:
  ssh_user: ubuntu

# Does nothing unless the image is in ECR.
initialization_commands:
  - >-
    case ${registry} in *.dkr.ecr.*) aws ecr get-login-password --region $(echo ${registry} | cut -d. -f4)
    | docker login --username AWS --password-stdin ${registry};; esac

available_node_types:
  head:
    resources: { CPU: 0 } # keeps training off it
    max_workers: 0
    node_config: &node
      InstanceType: m6i.xlarge
      IamInstanceProfile: { Arn: "${HeadProfile}" }
      SecurityGroupIds: ["${SecurityGroup}"]
      ImageId: ${ami}
      MetadataOptions: { HttpTokens: required }
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: { VolumeSize: 200, VolumeType: gp3, Encrypted: true, DeleteOnTermination: true }
  gpu:
    resources: {} # Ray looks them up
    min_workers: 0
    max_workers: ${max_nodes}
    node_config:
      <<: *node
      InstanceType: ${machine}
      IamInstanceProfile: { Arn: "${WorkerProfile}" }
      InstanceMarketOptions: { MarketType: spot }
