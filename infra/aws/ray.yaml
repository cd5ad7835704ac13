provider:
  type: aws
  region: ${region}
  availability_zone: ${node_zone} # traffic between zones is billed, and EFA cannot cross them
  cache_stopped_nodes: false # a stopped node's disk is still billed

# Does nothing unless the image is in ECR.
initialization_commands:
  - >-
    case ${registry} in *.dkr.ecr.*) aws ecr get-login-password --region $(echo ${registry} | cut -d. -f4)
    | docker login --username AWS --password-stdin ${registry};; esac

available_node_types:
  head:
    resources: { CPU: 0 } # keeps training off it
    max_workers: 0
    node_config:
      <<: &node
        ImageId: ${image_id}
        KeyName: pnpscale-${name}
        MetadataOptions: { HttpTokens: required }
        BlockDeviceMappings:
          - DeviceName: /dev/sda1
            Ebs: { VolumeSize: 200, VolumeType: gp3, Encrypted: true, DeleteOnTermination: true }
      InstanceType: ${head}
      IamInstanceProfile: { Arn: "${HeadProfile}" }
      SubnetIds: ["${Subnet}"]
      SecurityGroupIds: ["${SecurityGroup}"]
  gpu:
    resources: {} # Ray looks them up
    min_workers: 0
    max_workers: ${max_nodes}
    node_config:
      <<: *node
      InstanceType: ${machine}
      IamInstanceProfile: { Arn: "${WorkerProfile}" }
      NetworkInterfaces: ${interfaces}
      InstanceMarketOptions: { MarketType: spot }
