AWSTemplateFormatVersion: "2010-09-09"
Description: >-
  The network, key and roles of a pnpscale cluster. Ray's own would open SSH to the world, give the head all
  of EC2 and S3, and outlast the cluster.

Parameters:
  Bucket: { Type: String }
  SshFrom: { Type: String }
  Zone: { Type: "AWS::EC2::AvailabilityZone::Name" }
  PublicKey: { Type: String }
  Nat: { Type: String, AllowedValues: ["yes", "no"] }

Conditions:
  HasNat: { Fn::Equals: [{ Ref: Nat }, "yes"] }

Resources:
  Key:
    Type: AWS::EC2::KeyPair
    Properties:
      KeyName: { Fn::Sub: "pnpscale-${AWS::StackName}" }
      PublicKeyMaterial: { Ref: PublicKey }

  Network:
    Type: AWS::EC2::VPC
    Properties: { CidrBlock: 10.128.0.0/16, EnableDnsHostnames: true, EnableDnsSupport: true }

  Gateway:
    Type: AWS::EC2::InternetGateway

  Attachment:
    Type: AWS::EC2::VPCGatewayAttachment
    Properties: { VpcId: { Ref: Network }, InternetGatewayId: { Ref: Gateway } }

  Subnet:
    Type: AWS::EC2::Subnet
    Properties:
      VpcId: { Ref: Network }
      AvailabilityZone: { Ref: Zone }
      CidrBlock: 10.128.0.0/20
      MapPublicIpOnLaunch: true

  Routes:
    Type: AWS::EC2::RouteTable
    Properties: { VpcId: { Ref: Network } }

  SubnetRoutes:
    Type: AWS::EC2::SubnetRouteTableAssociation
    Properties: { SubnetId: { Ref: Subnet }, RouteTableId: { Ref: Routes } }

  ToInternet:
    Type: AWS::EC2::Route
    DependsOn: Attachment
    Properties: { RouteTableId: { Ref: Routes }, DestinationCidrBlock: 0.0.0.0/0, GatewayId: { Ref: Gateway } }

  # Nodes with several network cards get no public address, and reach the registry through a NAT gateway.
  NatSubnet:
    Type: AWS::EC2::Subnet
    Condition: HasNat
    Properties:
      VpcId: { Ref: Network }
      AvailabilityZone: { Ref: Zone }
      CidrBlock: 10.128.16.0/20
      MapPublicIpOnLaunch: true # without effect on those nodes, but Ray takes no other subnet

  NatAddress:
    Type: AWS::EC2::EIP
    Condition: HasNat
    DependsOn: Attachment
    Properties: { Domain: vpc }

  NatGateway:
    Type: AWS::EC2::NatGateway
    Condition: HasNat
    Properties: { SubnetId: { Ref: Subnet }, AllocationId: { Fn::GetAtt: [NatAddress, AllocationId] } }

  NatRoutes:
    Type: AWS::EC2::RouteTable
    Condition: HasNat
    Properties: { VpcId: { Ref: Network } }

  NatSubnetRoutes:
    Type: AWS::EC2::SubnetRouteTableAssociation
    Condition: HasNat
    Properties: { SubnetId: { Ref: NatSubnet }, RouteTableId: { Ref: NatRoutes } }

  ToNat:
    Type: AWS::EC2::Route
    Condition: HasNat
    Properties:
      { RouteTableId: { Ref: NatRoutes }, DestinationCidrBlock: 0.0.0.0/0, NatGatewayId: { Ref: NatGateway } }

  ToS3: # which is free, while the NAT gateway bills every byte
    Type: AWS::EC2::VPCEndpoint
    Condition: HasNat
    Properties:
      VpcId: { Ref: Network }
      ServiceName: { Fn::Sub: "com.amazonaws.${AWS::Region}.s3" }
      RouteTableIds: [{ Ref: NatRoutes }]

  SecurityGroup:
    Type: AWS::EC2::SecurityGroup
    Properties:
      GroupDescription: SSH from one network, and anything between the nodes
      VpcId: { Ref: Network }
      SecurityGroupIngress:
        - { IpProtocol: tcp, FromPort: 22, ToPort: 22, CidrIp: { Ref: SshFrom } }
      SecurityGroupEgress:
        - { IpProtocol: "-1", CidrIp: 0.0.0.0/0 }

  ToNodes: # EFA's traffic has no IP address, so the rule above does not let it out
    Type: AWS::EC2::SecurityGroupEgress
    Properties:
      GroupId: { Fn::GetAtt: [SecurityGroup, GroupId] }
      DestinationSecurityGroupId: { Fn::GetAtt: [SecurityGroup, GroupId] }
      IpProtocol: "-1"

  BetweenNodes:
    Type: AWS::EC2::SecurityGroupIngress
    Properties:
      GroupId: { Fn::GetAtt: [SecurityGroup, GroupId] }
      SourceSecurityGroupId: { Fn::GetAtt: [SecurityGroup, GroupId] }
      IpProtocol: "-1"

  NodePolicy:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: [s3:ListBucket, s3:GetBucketLocation]
            Resource: { Fn::Sub: "arn:${AWS::Partition}:s3:::${Bucket}" }
          - Effect: Allow
            Action: [s3:GetObject, s3:PutObject, s3:DeleteObject, s3:AbortMultipartUpload]
            Resource: { Fn::Sub: "arn:${AWS::Partition}:s3:::${Bucket}/*" }
          - Effect: Allow
            Action: [ecr:GetAuthorizationToken, ecr:BatchGetImage, ecr:GetDownloadUrlForLayer]
            Resource: "*"

  WorkerRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement: [{ Effect: Allow, Principal: { Service: ec2.amazonaws.com }, Action: sts:AssumeRole }]
      ManagedPolicyArns: [{ Ref: NodePolicy }]

  HeadRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement: [{ Effect: Allow, Principal: { Service: ec2.amazonaws.com }, Action: sts:AssumeRole }]
      ManagedPolicyArns: [{ Ref: NodePolicy }]
      Policies:
        - PolicyName: autoscaler
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: [ec2:Describe*, ec2:RunInstances]
                Resource: "*"
              - Effect: Allow
                Action: ec2:CreateTags
                Resource: "*"
                Condition: { StringEquals: { ec2:CreateAction: RunInstances } }
              - Effect: Allow
                Action: [ec2:CreateTags, ec2:TerminateInstances]
                Resource: "*"
                Condition:
                  StringEquals: { aws:ResourceTag/ray-cluster-name: { Ref: AWS::StackName } }
              - Effect: Allow
                Action: iam:PassRole
                Resource: { Fn::GetAtt: [WorkerRole, Arn] }
              - Effect: Allow # for an account's first spot request
                Action: iam:CreateServiceLinkedRole
                Resource: "*"
                Condition: { StringEquals: { iam:AWSServiceName: spot.amazonaws.com } }

  HeadProfile:
    Type: AWS::IAM::InstanceProfile
    Properties: { Roles: [{ Ref: HeadRole }] }

  WorkerProfile:
    Type: AWS::IAM::InstanceProfile
    Properties: { Roles: [{ Ref: WorkerRole }] }

Outputs:
  Subnet: { Value: { Ref: Subnet } }
  NatSubnet: { Condition: HasNat, Value: { Ref: NatSubnet } }
  SecurityGroup: { Value: { Fn::GetAtt: [SecurityGroup, GroupId] } }
  HeadProfile: { Value: { Fn::GetAtt: [HeadProfile, Arn] } }
  WorkerProfile: { Value: { Fn::GetAtt: [WorkerProfile, Arn] } }
