"""Whether nodes can pull an image, asked as `docker pull` would."""

import hashlib
import json
import re
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import Request, urlopen

from infra.common import Findings

SCHEME = "https"
MANIFESTS = (
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)


def split(image: str) -> tuple[str, str, str]:
    """The registry's host, the repository, and the tag or digest."""
    name, _, digest = image.partition("@")
    host, slash, rest = name.partition("/")
    if not (slash and re.search(r"[.:]|^localhost$", host)):
        host, rest = "docker.io", name
    repository, _, tag = rest.partition(":")
    if host == "docker.io" and "/" not in repository:
        repository = f"library/{repository}"
    return host, repository, digest or tag or "latest"


def pinned(image: str, digest: str) -> str:
    """A tag can move, and nodes that start later would then differ from the head."""
    host, repository, _ = split(image)
    return f"{host}/{repository}@{digest}"


def check(image: str, found: Findings, own_registry: str, token: str = "") -> None:
    """Without a token the image must be public, since nodes log in to `own_registry` alone."""
    host, repository, reference = split(image)
    server = "registry-1.docker.io" if host == "docker.io" else host
    try:
        manifest = _manifest(f"{SCHEME}://{server}/v2/{repository}/manifests/{reference}", token)
        found.facts["pinned_image"] = pinned(image, f"sha256:{hashlib.sha256(manifest).hexdigest()}")
    except (OSError, ValueError) as error:
        status = error.code if isinstance(error, HTTPError) else None
        if status == 404:
            found.problems.append(f"There is no image {image}. Push it, or check --image.")
        elif status in (401, 403) and token:
            found.problems.append(f"You may not read {image}, or it does not exist. Check --image.")
        elif status in (401, 403):
            found.problems.append(
                f"{image} is private or does not exist, and nodes have no login for {host}. "
                f"Push it to {own_registry}."
            )
        else:
            found.warnings.append(f"{host} could not be asked whether nodes can pull the image: {error}.")


def _manifest(url: str, token: str) -> bytes:
    try:
        return _get(url, token)
    except HTTPError as error:
        challenge = dict(re.findall(r'(\w+)="([^"]*)"', error.headers.get("WWW-Authenticate", "")))
        realm = challenge.pop("realm", "")
        if token or error.code != 401 or not realm.startswith(f"{SCHEME}://"):
            raise
    answer = json.loads(_get(f"{realm}?{urlencode(challenge)}", ""))  # most want a token for public ones too
    return _get(url, answer.get("token") or answer.get("access_token", ""))


def _get(url: str, token: str) -> bytes:
    request = Request(url, headers={"Accept": ", ".join((*MANIFESTS, "application/json"))})
    if token:
        request.add_unredirected_header("Authorization", f"Bearer {token}")
    with urlopen(request, timeout=20) as answer:
        return answer.read()
