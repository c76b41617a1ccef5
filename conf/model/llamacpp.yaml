defaults: [openai, _self_]

dialect: llamacpp
base_url: http://localhost:8080/v1
api_key_env: LLAMA_API_KEY  # needed only if the server was started with one
concurrency: 16  # the server handles one request per slot and queues the rest

# No filter, so that the server's own defaults do not apply.
top_p: 1.0
top_k: 0
min_p: 0.0
