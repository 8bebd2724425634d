"""`tandem serve`: vLLM behind the rollout service. It needs the `server` extra.

From the top down, so that each part imports only those listed after it:

    main.py            starts the parts below, and registers the server with the trainer
    health.py          gRPC's health check
    openai_routes.py   the optional HTTP routes
    service.py         the gRPC service that generates and scores
    weights/           pulls new versions, and loads them into the engine
    engine/            vLLM itself
    preparing.py       rewrites a model that vLLM cannot load as it is stored
    plugin.py          the entry point that runs in each of vLLM's processes
    latent_cache.py    refuses a model that needs a cache of latents
    log_redaction.py   keeps secrets out of the log
    cpu/, gpu/         what each kind of device needs
    leaving.py         hands the running requests back on SIGTERM
    settings.py, errors.py
"""
