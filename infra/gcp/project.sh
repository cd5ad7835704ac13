#!/usr/bin/env bash
# usage: project.sh create|delete NAME PROJECT REGION BUCKET SSH_FROM
# The network and accounts of one cluster. A project's default network has SSH open to the world, and Ray's
# default account may use every bucket.
set -euo pipefail

action=$1 name=$2 project=$3 region=$4 bucket=$5 ssh_from=$6
nodes=10.128.0.0/20
head=$name-head@$project.iam.gserviceaccount.com
worker=$name-worker@$project.iam.gserviceaccount.com
export CLOUDSDK_CORE_PROJECT=$project CLOUDSDK_COMPUTE_REGION=$region CLOUDSDK_CORE_DISABLE_PROMPTS=1

# usage: exists "KIND OF RESOURCE" NAME
exists() {
    read -ra kind <<<"$1"
    gcloud "${kind[@]}" describe "$2" &>/dev/null
}

# usage: roles add|remove ACCOUNT
roles() {
    local change=$1-iam-policy-binding member=--member=serviceAccount:$2
    gcloud storage buckets "$change" "gs://$bucket" "$member" --role=roles/storage.objectAdmin
    gcloud storage buckets "$change" "gs://$bucket" "$member" --role=roles/storage.legacyBucketReader
    gcloud projects "$change" "$project" "$member" --role=roles/artifactregistry.reader --condition=None
    if [[ $2 == "$head" ]]; then
        gcloud projects "$change" "$project" "$member" --role=roles/compute.instanceAdmin.v1 --condition=None
    fi
} >/dev/null

create() {
    exists "compute networks" "$name" || gcloud compute networks create "$name" --subnet-mode=custom
    exists "compute networks subnets" "$name" ||
        gcloud compute networks subnets create "$name" --network="$name" --range="$nodes"
    exists "compute firewall-rules" "$name-nodes" ||
        gcloud compute firewall-rules create "$name-nodes" --network="$name" --allow=all --source-ranges="$nodes"
    if exists "compute firewall-rules" "$name-ssh"; then
        gcloud compute firewall-rules update "$name-ssh" --source-ranges="$ssh_from"
    else
        gcloud compute firewall-rules create "$name-ssh" --network="$name" --allow=tcp:22 --source-ranges="$ssh_from"
    fi
    for account in "$head" "$worker"; do
        if ! exists "iam service-accounts" "$account"; then
            gcloud iam service-accounts create "${account%@*}"
            sleep 60 # until then, other services may not know the account
        fi
        roles add "$account"
    done
    gcloud iam service-accounts add-iam-policy-binding "$worker" \
        --member="serviceAccount:$head" --role=roles/iam.serviceAccountUser >/dev/null
}

# usage: remove "KIND OF RESOURCE" NAME
remove() {
    read -ra kind <<<"$1"
    if exists "$@"; then gcloud "${kind[@]}" delete "$2"; fi
}

delete() {
    for account in "$head" "$worker"; do
        if exists "iam service-accounts" "$account"; then roles remove "$account" || true; fi
        remove "iam service-accounts" "$account"
    done
    remove "compute firewall-rules" "$name-ssh"
    remove "compute firewall-rules" "$name-nodes"
    remove "compute networks subnets" "$name"
    remove "compute networks" "$name"
}

case $action in
create) create ;;
delete) delete ;;
*) exit 2 ;;
esac
