"""Runs a server process: it starts the engine, answers requests, follows the weights, and joins a trainer."""

import asyncio
import logging
import os
import time
from contextlib import AsyncExitStack, suppress
from importlib.util import find_spec
from socket import socket

from grpc_health.v1 import health

from bridge.errors import UserError
from bridge.hf.model_folder import ModelFolder, locate, read_companions
from bridge.hf.tensor_names import has_tower
from bridge.net import http as web
from bridge.net import rpc
from bridge.net.security import uses_tls
from bridge.sync.weight_source import WeightSource
from rollout.model_identity import describe, digest_weights
from rollout.processes.environment import search_path
from rollout.server.fetching.model import fetched_model
from rollout.server.gpu.devices import NO_GPUS, gpus_are_hidden, present_gpus, select_gpus, visible_gpus
from rollout.server.health import report_health
from rollout.server.joining import Membership, choose_listener, choose_trainer
from rollout.server.leaving import CLOSE_SECONDS, THREAD_SECONDS, exit_within, stop_on_signals
from rollout.server.preparing import discard_weights, prepared
from rollout.server.service import RolloutService
from rollout.server.settings import ServeSettings
from rollout.server.weights.follower import Follower
from rollout.server.weights.gate import Gate
from rollout.v1.rollout_pb2 import ModelIdentity

log = logging.getLogger(__name__)

# vLLM reads these when it is imported.
ENVIRONMENT = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_LOGGING_LEVEL": "WARNING",
}


def serve(model: str | None, settings: ServeSettings) -> None:
    """Run until a signal arrives or the engine dies. Without a `model`, take the one of `settings.weights`."""
    if find_spec("vllm") is None:
        raise UserError("Serving needs vLLM. Install Tandem with its `server` extra.")
    if settings.role and (settings.weights or not settings.trainer):
        raise UserError("--role is for a frozen model: give --trainer, and no --weights.")
    if listen := choose_listener(settings):
        rpc.check_exposure(listen, settings.insecure)
    if settings.weights:
        WeightSource(settings.weights).close()  # Reports a bad address, URL or certificate.
    trainer = choose_trainer(settings)
    if listen:  # The engine takes a while to start, and a taken port should be reported before that.
        rpc.Server(listen, {}, settings.insecure).close()
    http = web.listen(settings.http, settings.insecure) if settings.http else None
    os.environ.update(engine_environment(settings))
    with asyncio.Runner() as runner:
        # Not `runner.run`, which would hold back Ctrl-C until the engine has started.
        runner.get_loop().run_until_complete(_serve(model, settings, trainer, http))


def engine_environment(settings: ServeSettings) -> dict[str, str]:
    """Return the environment variables to set before vLLM is imported."""
    variables = {name: os.environ.get(name, value) for name, value in ENVIRONMENT.items()}
    if variables["VLLM_HOST_IP"] == ENVIRONMENT["VLLM_HOST_IP"]:
        # With several GPUs, NCCL would listen on the machine's outer address, and it has no token.
        variables["NCCL_SOCKET_IFNAME"] = os.environ.get("NCCL_SOCKET_IFNAME", "lo")
    # A process forked after gRPC has started can hang.
    variables["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"
    # FlashInfer builds its kernels with `ninja`, which is installed beside this Python.
    variables["PATH"] = search_path()
    if settings.devices:
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(select_gpus(settings.devices))
    elif gpus_are_hidden():
        variables["CUDA_VISIBLE_DEVICES"] = NO_GPUS
    elif (present := present_gpus()) and not visible_gpus():
        raise UserError(
            f"CUDA_VISIBLE_DEVICES={os.environ['CUDA_VISIBLE_DEVICES']} names none of this machine's GPUs, which are "
            f'{", ".join(present)}. To use the CPU, set CUDA_VISIBLE_DEVICES="".'
        )
    return variables


def identify(name: str, model: ModelFolder, settings: ServeSettings) -> ModelIdentity:
    """Describe the model as vLLM will see it, after the engine arguments `hf_overrides` and `tokenizer`."""
    overrides = settings.engine_args.get("hf_overrides", {})
    config = model.config | overrides
    if has_tower(model.config):  # vLLM merges the overrides of an inner config into it.
        config["text_config"] = model.config["text_config"] | overrides.get("text_config", {})
    files = read_companions(model.path)
    if tokenizer := settings.engine_args.get("tokenizer"):
        # The generation config still comes from the model's own folder.
        generation = {file: content for file, content in files.items() if file == "generation_config.json"}
        files = read_companions(locate(tokenizer, with_weights=False))
        files.pop("generation_config.json", None)
        files |= generation
    identity = describe(name, config, files)
    with suppress(UserError):  # vLLM reads more formats than Tandem does, and a frozen model may be in any.
        identity.weights = digest_weights(model)
    return identity


async def _serve(
    name: str | None, settings: ServeSettings, trainer: str | None, http: tuple[socket, str] | None
) -> None:
    async with AsyncExitStack() as stack:
        fetched = None
        if name is None:
            fetched = stack.enter_context(fetched_model(settings))
            name, settings = fetched.name, fetched.settings
        given = fetched.folder if fetched else ModelFolder(name)
        # A trainer's versions are never in MXFP4, and only a GPU has kernels for it.
        keeps_mxfp4 = not settings.weights and bool(visible_gpus())
        drafts = bool(settings.speculative_tokens)
        quantization = fetched.quantization if fetched else settings.quantization
        model = stack.enter_context(prepared(given, quantization, keeps_mxfp4, drafts))
        identity = identify(name, given, settings)
        log.info("Starting vLLM on %s.", model.path)
        began = time.monotonic()
        from rollout.server.engine import Engine  # This imports vLLM, which must wait for `engine_environment`.

        engine = await Engine.start(model.path, settings)
        stack.callback(engine.close)
        log.info("vLLM started in %.0f s.", time.monotonic() - began)
        if fetched:
            fetched.check_context(engine.context)
        gate = Gate(settings.drain)
        follower = None
        if settings.weights:
            follower = Follower(engine, gate, model, settings.weights, settings.max_lora_rank, drafts, bool(fetched))
            if fetched:
                fetched.hand_over(follower)
        if model is not given:
            discard_weights(model)
        service = RolloutService(engine, gate, follower, settings, identity)
        status = health.aio.HealthServicer()
        address = None
        if listen := choose_listener(settings):
            server, address = await rpc.start_async_server(listen, service.as_services(), settings.insecure, status)
            stack.push_async_callback(lambda: server.stop(CLOSE_SECONDS if service.is_leaving else None))

        stop = stop_on_signals()
        tasks = [asyncio.create_task(work) for work in (stop.wait(), engine.watch(), service.handle_sleeps())]
        tasks.append(asyncio.create_task(report_health(status, service)))
        if follower:
            tasks.append(asyncio.create_task(follower.run()))
        if http:
            from rollout.server.openai_routes import build_app

            http_socket, http_address = http
            app = await build_app(engine, gate, name, settings)
            tasks.append(web.serve(app, http_socket, uses_tls()))
            log.info("OpenAI's routes are at %s://%s/v1.", "https" if uses_tls() else "http", http_address)
        membership = Membership(trainer, address, service, settings) if trainer else None
        if membership:
            tasks.append(asyncio.create_task(membership.run()))
        for task in tasks:
            stack.callback(task.cancel)
        if membership:
            stack.push_async_callback(membership.leave)
        log.info("Listening on %s.", address or "no port, since TLS has no key here")
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        if stop.is_set():
            log.info("Handing the running requests back, and stopping.")
            await service.leave()
        else:
            done.pop().result()
    exit_within(THREAD_SECONDS)
