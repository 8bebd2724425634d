"""The cluster examples, as far as they can be checked with no cluster."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from bridge.net.rpc import split_address
from bridge.settings import RelaySettings
from rollout.server.joining import choose_trainer, is_outbound
from rollout.server.settings import ServeSettings
from tandem.cli import parse
from tandem.config import RunConfig, load_config, validate
from tandem.inputs.offer import offered_settings

ROOT = Path(__file__).parents[2]
CLUSTER = ROOT / "examples/cluster"
CONFIG, SCRIPT = CLUSTER / "config.toml", CLUSTER / "train.sbatch"
OBJECTS = [each for path in sorted(CLUSTER.glob("kubernetes/*.yaml")) for each in yaml.safe_load_all(path.read_text())]
POD_IP = "192.0.2.1"

# These run one after another, on this machine, what Slurm would run on many nodes.
STAND_INS = {
    "scontrol": 'if [ "$1" = show ]; then tr , "\\n" <<< "$3"; else echo scontrol "$@"; fi',
    "tandem": 'echo tandem "$@"; [ -n "$TANDEM_TOKEN" ] || exit 2; [ "$1" = serve ] || exit "$TRAINER_STATUS"',
    "srun": """
        while [[ $1 = --* ]]; do
            case $1 in --nodelist=*) nodes=${1#*=} ;; --ntasks-per-node=*) tasks=${1#*=} ;; esac
            shift
        done
        rank=0
        for node in ${nodes//,/ }; do
            for ((task = 0; task < tasks; task++, rank++)); do
                SLURMD_NODENAME=$node SLURM_LOCALID=$task SLURM_PROCID=$rank "$@" || status=$?
            done
        done
        exit "${status:-0}"
    """,
}


def settings_of(words, trainer_config=None):
    """What the command would run with. A server must have the trainer's model and its length, given or offered."""
    args, flags = parse(words)
    if hasattr(args, "CONFIG"):
        return load_config(ROOT / args.CONFIG if (ROOT / args.CONFIG).is_file() else CONFIG, flags)
    if args.command == "relay":
        return validate(RelaySettings, flags)
    settings, config = validate(ServeSettings, flags), trainer_config or load_config(CONFIG, {})
    length = settings.max_model_len if args.MODEL else offered_settings(config, model_context=2**20).least_context
    assert args.MODEL in (None, config.model.path)
    assert length == config.rollout.max_total_tokens
    return settings


def submit(folder, trainer_status=0, nodes="a,b,c,d"):
    """The script's exit status, and the commands that it ran."""
    for name, text in STAND_INS.items():
        (folder / name).write_text(f"#!/bin/bash\n{text}\n")
        (folder / name).chmod(0o755)
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": nodes, "SLURM_GPUS_ON_NODE": "2"}
    environment = job | {"PATH": f"{folder}:{os.defpath}", "TRAINER_STATUS": str(trainer_status)}
    done = subprocess.run(["bash", SCRIPT, CONFIG], env=environment, capture_output=True, text=True, timeout=20)
    return done.returncode, [line.split() for line in done.stdout.splitlines()]


def of_kind(kind):
    return [each for each in OBJECTS if each["kind"] == kind]


def trainer_job():
    (jobset,) = of_kind("JobSet")
    return jobset["spec"]["replicatedJobs"][0]["template"]


@pytest.fixture(scope="module")
def pods():
    """By label: each pod's container, and the settings that its arguments give."""
    found = {}
    for owner in (trainer_job(), *of_kind("Deployment")):
        template = owner["spec"]["template"]
        (container,) = template["spec"]["containers"]
        values = {"POD_IP": POD_IP} if any(each["name"] == "POD_IP" for each in container["env"]) else {}
        words = [re.sub(r"\$\((\w+)\)", lambda name, values=values: values[name[1]], w) for w in container["args"]]
        found[template["metadata"]["labels"]["app"]] = container, settings_of(words)
    return found


def port_of(settings):
    if isinstance(settings, ServeSettings):
        return split_address(settings.http)[1]
    return split_address(settings.weights.listen if isinstance(settings, RunConfig) else settings.listen)[1]


@pytest.mark.slow
def test_slurm_starts_one_trainer_on_two_nodes_and_a_server_on_each_other_gpu(tmp_path):
    status, commands = submit(tmp_path)
    trainers = [settings_of(words[1:]) for words in commands if words[1] == "train"]
    servers = [settings_of(words[1:]) for words in commands if words[1] == "serve"]

    assert status == 0
    hosts = [each.trainer.hosts for each in trainers]
    assert [(each.advertise, each.index, each.count) for each in hosts] == [("a", 0, 2), ("b", 1, 2)]
    assert {each.coordinator for each in hosts} == {"a:7600"}
    assert [(each.weights, is_outbound(each)) for each in servers] == [(f"a:{port_of(trainers[0])}", True)] * 4


@pytest.mark.parametrize(("trainer_status", "requeued"), [(0, False), (2, False), (143, True)])
def test_slurm_requeues_only_a_trainer_that_sigterm_stopped(tmp_path, trainer_status, requeued):
    status, commands = submit(tmp_path, trainer_status)
    assert (status, ["scontrol", "requeue", "7"] in commands) == (trainer_status, requeued)


def test_slurm_starts_nothing_if_no_node_is_left_for_servers(tmp_path):
    assert submit(tmp_path, nodes="a,b") == (2, [])


def test_probes_and_services_use_the_port_that_each_pod_listens_on(pods):
    for container, settings in pods.values():
        probes = [probe for name, probe in container.items() if name.endswith("Probe")]
        probed = {probe["httpGet" if isinstance(settings, ServeSettings) else "grpc"]["port"] for probe in probes}
        assert probed == {port["containerPort"] for port in container["ports"]} == {port_of(settings)}
    for service in of_kind("Service"):
        (port,) = service["spec"]["ports"]
        assert port.get("targetPort", port["port"]) == port_of(pods[service["spec"]["selector"]["app"]][1])


def test_a_server_is_restarted_by_its_liveness(pods):
    container, _ = pods["tandem-server"]
    assert container["livenessProbe"]["httpGet"]["path"] == "/health"


def test_weights_and_work_go_through_the_relay(pods):
    behind = {
        f"{each['metadata']['name']}:{each['spec']['ports'][0]['port']}": each["spec"]["selector"]["app"]
        for each in of_kind("Service")
    }
    server = pods["tandem-server"][1]
    assert behind[server.weights] == behind[choose_trainer(server)] == "tandem-relay"
    assert behind[parse(pods["tandem-relay"][0]["args"])[0].SOURCE] == "tandem-trainer"
    assert is_outbound(server)
    # JobSet makes a Service under its own name.
    assert of_kind("JobSet")[0]["metadata"]["name"] not in [each["metadata"]["name"] for each in of_kind("Service")]


def test_every_pod_takes_the_token_from_one_secret(pods):
    token = {"name": "TANDEM_TOKEN", "valueFrom": {"secretKeyRef": {"name": "tandem", "key": "token"}}}
    assert all(token in container["env"] for container, _ in pods.values())


@pytest.mark.parametrize("page", ["examples/cluster/README.md", "docs/guides/scaling.md"])
def test_the_commands_in_the_docs_are_valid(page):
    text = (ROOT / page).read_text().replace("\\\n", " ")
    commands = re.findall(r"^tandem ((?:run|train|check|serve|relay) .*)", text, re.MULTILINE)
    assert commands
    trainer_config = None
    for command in commands:  # Each server belongs to the trainer before it on the page.
        settings = settings_of(shlex.split(command, comments=True), trainer_config)
        if isinstance(settings, RunConfig):
            trainer_config = settings


def test_the_manifests_fit_the_schemas_of_kubernetes():
    """JobSet's own fields have no schema here, but the Job inside it has."""
    job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "trainer"}} | trainer_job()
    for each in (job, *(each for each in OBJECTS if each["kind"] != "JobSet")):
        kubernetes_validate.validate(each, "1.33", strict=True)


def test_shellcheck_passes_the_slurm_script():
    done = subprocess.run([Path(sys.executable).with_name("shellcheck"), SCRIPT], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
