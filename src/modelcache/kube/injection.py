"""Give a pod that asks for it the mount and the Hugging Face variables: all of it, or nothing."""

from modelcache.errors import Conflict, Invalid
from modelcache.kube.pods import HUB_CACHE_VARIABLES, Cache, Json, is_under, variables

REQUEST = "modelcache/inject"
CONTAINERS = "modelcache/containers"
_VOLUME_NAME = "modelcache"


def inject(pod: Json, cache: Cache, namespace: str, host_path_allowed: bool) -> None:
    """Change the pod in place, or raise with the reason before changing anything."""
    spec = pod["spec"]
    containers = _chosen_containers(pod)
    source = cache.volume_source(namespace, host_path_allowed)
    if source is None:
        raise Conflict(
            f"namespace {namespace} forbids hostPath and has no claim; "
            "add it to the chart's claims.namespaces"
        )
    volumes = spec.get("volumes", [])
    ours = {volume["name"] for volume in volumes if cache.holds(volume, namespace)}
    lacking = [each for each in containers if not _has_mount(each, cache.mountpoint, ours)]
    for container in containers:
        _check_variables(container, cache.mountpoint)
    volume = {"name": _VOLUME_NAME, **source}
    if lacking and volume not in volumes:
        if any(other["name"] == _VOLUME_NAME for other in volumes):
            raise Conflict(f"the pod has another volume named {_VOLUME_NAME}; rename it")
        spec["volumes"] = [*volumes, volume]

    for container in lacking:
        container.setdefault("volumeMounts", []).append(
            {
                "name": _VOLUME_NAME,
                "mountPath": cache.mountpoint,
                "readOnly": True,
                "mountPropagation": "HostToContainer",
            }
        )
    defaults = {"HF_HUB_CACHE": f"{cache.mountpoint}/hub", "HF_HUB_OFFLINE": "1"}
    for container in containers:
        given = variables(container)
        added = [{"name": name, "value": defaults[name]} for name in defaults if name not in given]
        # First, so that the container's own variables can refer to them.
        container["env"] = added + container.get("env", [])


def _chosen_containers(pod: Json) -> list[Json]:
    annotations = pod["metadata"]["annotations"]
    if annotations[REQUEST] != "true":
        raise Invalid(f'{REQUEST} is {annotations[REQUEST][:40]!r}; write "true" or "false"')
    every = [*pod["spec"].get("initContainers", []), *pod["spec"]["containers"]]
    names = {name.strip() for name in annotations.get(CONTAINERS, "").split(",")} - {""}
    if unknown := sorted(names - {container["name"] for container in every}):
        raise Invalid(f"the pod has no container {unknown[0]!r}; correct {CONTAINERS}")
    return [container for container in every if not names or container["name"] in names]


def _has_mount(container: Json, mountpoint: str, ours: set[str]) -> bool:
    # Nothing can be mounted below a read-only mount either: there is no directory to mount on.
    mounts = [
        m for m in container.get("volumeMounts", []) if is_under(m["mountPath"], [mountpoint])
    ]
    for mount in mounts:
        if mount["name"] not in ours or mount["mountPath"].rstrip("/") != mountpoint:
            raise Conflict(
                f"container {container['name']} mounts {mount['name']} at {mount['mountPath']}; "
                f"move it, or leave the container out of {CONTAINERS}"
            )
    return bool(mounts)


def _check_variables(container: Json, mountpoint: str) -> None:
    for name, value in variables(container).items():
        if name in HUB_CACHE_VARIABLES and not is_under(value, [mountpoint]):
            raise Conflict(
                f"container {container['name']} sets its own {name}; "
                f"unset it, or leave the container out of {CONTAINERS}"
            )
