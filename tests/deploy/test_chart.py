"""What the chart renders, and what it refuses."""

import pytest
import yaml

from modelcache.kube.admission import NVSNAP_MARKERS
from modelcache.settings import parse_size
from support import cli_json

from .control_plane import CHART, helm, render

EVERYTHING = {
    "webhook": {"enabled": True},
    "podMonitor": {"enabled": True, "labels": {"release": "prometheus"}},
    "alerts": {"enabled": True, "labels": {"release": "prometheus"}},
    "claims": {"namespaces": ["team"]},
}
WORKER = ("DaemonSet", "modelcache-worker-8gpu")
KEEPER = ("DaemonSet", "modelcache-keeper")


def pod_of(workload):
    return workload["spec"]["template"]["spec"]


def requested(pod):
    return sum(parse_size(each["resources"]["requests"]["memory"]) for each in pod["containers"])


def test_the_chart_and_the_code_have_the_same_tiers_and_markers(tmp_path):
    objects = render(tmp_path)
    chart = {
        each["spec"]["selector"]["matchLabels"]["modelcache/tier"]: requested(pod_of(each))
        for (kind, name), each in objects.items()
        if kind == "DaemonSet" and "worker" in name
    }
    rows = cli_json("tiers")["tiers"]
    assert chart == {str(row["gpus"] or "other"): row["worker_bytes"] for row in rows}
    assert {row["keeper_bytes"] for row in rows} == {requested(pod_of(objects[KEEPER]))}
    values = yaml.safe_load((CHART / "values.yaml").read_text())
    assert tuple(values["webhook"]["checkpointMarkers"]) == NVSNAP_MARKERS


def test_only_the_keeper_is_privileged_and_only_untaint_has_a_token(tmp_path):
    pods = [
        pod_of(o)
        for o in render(tmp_path, **EVERYTHING).values()
        if "template" in o.get("spec", {})
    ]
    assert len(pods) == 7 and not any(pod["automountServiceAccountToken"] for pod in pods)
    containers = [
        each for pod in pods for each in pod["containers"] + pod.get("initContainers", [])
    ]
    for container in containers:
        security, name = container["securityContext"], container["name"]
        assert security.get("privileged", False) == (name == "keeper")
        assert name == "keeper" or security["capabilities"]["drop"] == ["ALL"]
        assert any(m["name"] == "token" for m in container["volumeMounts"]) == (name == "untaint")


def test_tiers_can_be_added_and_removed(tmp_path):
    objects = render(tmp_path, tiers={"16": "8Gi", "1": None})
    assert requested(pod_of(objects["DaemonSet", "modelcache-worker-16gpu"])) == 8 << 30
    assert ("DaemonSet", "modelcache-worker-1gpu") not in objects
    affinity = pod_of(objects["DaemonSet", "modelcache-worker-other"])["affinity"]["nodeAffinity"]
    (term,) = affinity["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"]
    assert term["matchExpressions"][0]["values"] == ["16", "2", "4", "8"]


def test_the_monitor_finds_the_workers_and_no_one_else(tmp_path):
    objects = render(tmp_path, **EVERYTHING)
    monitor = objects["PodMonitor", "modelcache-worker"]
    wanted = monitor["spec"]["selector"]["matchLabels"].items()
    for key in (WORKER, KEEPER, ("Deployment", "modelcache-webhook")):
        labels = objects[key]["spec"]["template"]["metadata"]["labels"]
        assert (wanted <= labels.items()) == (key == WORKER)
    (port,) = pod_of(objects[WORKER])["containers"][0]["ports"]
    assert monitor["spec"]["podMetricsEndpoints"][0]["port"] == port["name"]
    rules = objects["PrometheusRule", "modelcache-alerts"]
    assert rules["spec"] == yaml.safe_load((CHART / "alerts.yaml").read_text())
    assert all(each["metadata"]["labels"]["release"] == "prometheus" for each in (rules, monitor))


def test_optional_parts_can_be_left_out(tmp_path):
    objects = render(
        tmp_path,
        startupTaint={"enabled": False},
        credentials={"serviceAccount": {"create": False, "name": "mine"}},
        worker={"probes": {"liveness": None}},
    )
    assert {kind for kind, _ in objects} == {"DaemonSet"}
    assert [each["name"] for each in pod_of(objects[KEEPER])["containers"]] == ["keeper"]
    assert pod_of(objects[WORKER])["serviceAccountName"] == "mine"
    assert "livenessProbe" not in pod_of(objects[WORKER])["containers"][0]
    older = {kind for kind, _ in render(tmp_path, "--kube-version", "1.29.0")}
    assert "ClusterRole" in older and "ValidatingAdmissionPolicy" not in older


def test_the_api_server_knows_every_field_with_the_other_values_set(cluster, tmp_path):
    objects = render(
        tmp_path,
        origin="/srv/origin",
        originVolume={"persistentVolumeClaim": {"claimName": "origin"}},
        image={"tag": 20270101, "pullSecrets": ["registry"]},
        credentials={"serviceAccount": {"annotations": {"eks.amazonaws.com/role-arn": "role"}}},
        sharedVolume={"claimName": "shared"},
        nodeSelector={"pool": "gpu"},
        worker={
            "cpu": {"request": 0.5, "limit": 1},
            "maxUnavailable": 1,
            "supplementalGroups": [2000000],
            "podLabels": {"team": "a"},
            "env": [{"name": "MODELCACHE_NO_PASSTHROUGH", "value": "1"}],
        },
        webhook={"enabled": True, "tls": {"secretName": "mine"}, "annotations": {"inject": "ca"}},
        claims={"namespaces": ["modelcache"]},
    )
    assert pod_of(objects[WORKER])["containers"][0]["image"] == "modelcache:20270101"
    assert ("Secret", "modelcache-webhook") not in objects
    cluster.add_namespace("modelcache")
    for (kind, _), body in objects.items():
        group = f"/apis/{body['apiVersion']}" if "/" in body["apiVersion"] else "/api/v1"
        resources = cluster.call("GET", group)["resources"]
        resource = next(each for each in resources if each["kind"] == kind)
        path = f"{group}{'/namespaces/modelcache' * resource['namespaced']}/{resource['name']}"
        body["metadata"]["name"] += "-dry"
        assert cluster.call("POST", path, body, dryRun="All", fieldValidation="Strict")


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"origin": ""}, "origin is not set"),
        ({"origin": "gs://models"}, "origin"),
        ({"origin": "r2://models"}, "needs an endpoint"),
        ({"orign": "s3://models"}, "orign"),
        ({"tiers": {"8": "128Mi"}}, "128Mi"),
        ({"tiers": {"other": None}}, "other"),
        ({"mountpoint": "/models"}, "mountpoint"),
        ({"cache": {"hostPath": "/mnt/model_cache/cas"}}, "overlaps the mountpoint"),
        ({"sharedVolume": {"hostPath": "/mnt/shared"}}, "hostPath"),
        ({"sharedVolume": {"claimName": "a", "nfs": {"server": "b", "path": "/"}}}, "only one"),
        ({"webhook": {"enabled": True, "tls": {"secretName": "mine"}}}, "caBundle"),
    ],
)
def test_bad_values_are_refused_by_name(tmp_path, values, message):
    done = helm(
        tmp_path, "template", CHART, values={"origin": "s3://models", **values}, check=False
    )
    assert done.returncode and message in done.stderr
