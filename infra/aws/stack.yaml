AWSTemplateFormatVersion: "2010-09-09"
Description: >-
  The firewall and roles of a pnpscale cluster, in the default VPC. Ray's own would open SSH to the world
  and give the head all of EC2 and S3.

Parameters:
  Bucket: { Type: String }
  SshFrom: { Type: String }

Resources:
  SecurityGroup:
    Type: AWS::EC2::SecurityGroup
    Properties:
      GroupDescription: SSH from one network, and anything between the nodes
      SecurityGroupIngress:
        - { IpProtocol: tcp, FromPort: 22, ToPort: 22, CidrIp: { Ref: SshFrom } }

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
  SecurityGroup: { Value: { Fn::GetAtt: [SecurityGroup, GroupId] } }
  HeadProfile: { Value: { Fn::GetAtt: [HeadProfile, Arn] } }
  WorkerProfile: { Value: { Fn::GetAtt: [WorkerProfile, Arn] } }
