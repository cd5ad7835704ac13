"""What would keep a cluster on GCP from working. Nothing here changes the project."""

from infra import registry
from infra.common import KEEPS_CHECKPOINTS, Findings, Refused, Settings
from infra.gcp.resources import RDMA_MACHINES, existing, gcloud, plan, ray_nodes, region

SERVICES = ("cloudresourcemanager", "compute", "iam")  # which Ray calls
TCPX_MACHINES = ("a3-highgpu-8g", "a3-edgegpu-8g", "a3-megagpu-8g")


def check(settings: Settings, is_new: bool) -> Findings:
    found = Findings()
    try:
        token = gcloud(settings, "auth print-access-token", form="json(token)")["token"]
        gcloud(settings, "auth application-default print-access-token", form="json(token)")  # Ray's login
    except Refused as error:
        raise Refused(f"{error}\nLog in with `gcloud auth login --update-adc`.") from None
    enabled = {service["config"]["name"] for service in gcloud(settings, "services list", "--enabled")}
    if off := sorted({f"{name}.googleapis.com" for name in SERVICES} - enabled):
        raise Refused(f"Run `gcloud services enable {' '.join(off)} --project={settings['project']}`.")
    if is_new:
        _name_is_free(settings, found)
    for part in (_machine, _bucket):
        try:
            part(settings, found)
        except Refused as error:
            found.problems.append(str(error))
    host, repository, _ = registry.split(settings["image"])
    is_googles = f".{host}".endswith((".pkg.dev", ".gcr.io"))
    registry.check(settings["image"], found, "Artifact Registry", token if is_googles else "")
    if is_googles and (owner := repository.partition("/")[0]) != settings["project"]:
        found.warnings.append(
            f"The image is in the project {owner}. Unless it is public, let the accounts "
            f"{settings['name']}-head and {settings['name']}-worker read it there."
        )
    return found


def _name_is_free(settings: Settings, found: Findings) -> None:
    """`ray up` would replace the head of any cluster of that name."""
    there, name = existing(settings), settings["name"]
    taken = [f"{part} ({kind})" for kind, part, _ in plan(settings) if (kind, part) in there]
    taken += [node["name"] for node in ray_nodes(settings) if node["labels"]["ray-cluster-name"] == name]
    if taken:
        found.problems.append(
            f"The project has {', '.join(taken)}, not created from this computer. Choose another --name."
        )


def _machine(settings: Settings, found: Findings) -> None:
    machine, nodes = settings["machine"], settings["max_nodes"]
    kind = gcloud(settings, "compute machine-types describe", machine, f"--zone={settings['zone']}")
    if not kind.get("accelerators"):
        raise Refused(f"{machine} comes without GPUs. Choose another --machine.")
    model, gpus = (kind["accelerators"][0][key] for key in ("guestAcceleratorType", "guestAcceleratorCount"))
    found.facts["gpus"] = gpus
    if machine in RDMA_MACHINES:
        found.warnings.append(f"For RDMA on {machine}, the image must be built with --build-arg FABRIC=gib.")
    elif nodes > 1:
        lack = "needs GPUDirect-TCPX, which is not set up" if machine in TCPX_MACHINES else "has no GPUDirect"
        found.warnings.append(
            f"{machine} {lack}, so training on several nodes will be slow. "
            f"{' and '.join(RDMA_MACHINES)} get RDMA."
        )

    places = (
        gcloud(settings, "compute regions describe", region(settings)),
        gcloud(settings, "compute project-info describe"),
    )
    limits = {quota["metric"]: quota["limit"] for place in places for quota in place.get("quotas", [])}
    ordinary = f"{model.replace('tesla-', '').replace('-', '_').upper()}_GPUS"
    # Spot nodes use the ordinary quota where there is none of their own.
    metric = (
        ordinary
        if limits.get(ordinary) and not limits.get(f"PREEMPTIBLE_{ordinary}")
        else f"PREEMPTIBLE_{ordinary}"
    )
    if metric not in limits:
        found.warnings.append(f"gcloud does not show the spot quota for {model}. It is 0 in a new project.")
    for name in (metric, "GPUS_ALL_REGIONS"):
        if limits.get(name, -1) >= 0:  # -1 is no limit
            found.quota(name, limits[name], gpus, nodes)


def _bucket(settings: Settings, found: Findings) -> None:
    name = settings["bucket"]
    bucket = gcloud(settings, "storage buckets describe", f"gs://{name}", "--raw")
    if bucket["location"].lower() != region(settings):
        found.warnings.append(
            f"The bucket {name} is in {bucket['location']}, so reads may be billed as transfers."
        )
    expires = any(
        rule["action"]["type"] == "Delete"
        and ("daysSinceNoncurrentTime" in rule["condition"] or rule["condition"].get("isLive") is False)
        # Each checkpoint has a name of its own, so it never has newer versions.
        and not rule["condition"].keys() & {"numNewerVersions", "matchesSuffix"}
        and any(map("runs/".startswith, rule["condition"].get("matchesPrefix", [""])))
        for rule in bucket.get("lifecycle", {}).get("rule", [])
    )
    if bucket.get("versioning", {}).get("enabled") and not expires:
        found.warnings.append(
            f"The bucket {name} is versioned, {KEEPS_CHECKPOINTS}. "
            "Add a lifecycle rule with daysSinceNoncurrentTime, for all of it or for runs/."
        )
    if seconds := int(bucket.get("softDeletePolicy", {}).get("retentionDurationSeconds", 0)):
        found.warnings.append(
            f"The bucket {name} has soft delete for {seconds / 86400:g} days, {KEEPS_CHECKPOINTS}. "
            f"`gcloud storage buckets update gs://{name} --clear-soft-delete` ends that."
        )
